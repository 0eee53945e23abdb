"""Judges the chooser, under the installed calibration, against timings."""

from benchmarks.calibration.timings import Timed
from fuselt._plan.builder import Choice


def loss_of(timed: Timed, backend: str | None = None) -> float | None:
    """Return the time of the chosen plan over that of the best, or None if it was not timed.

    With a `backend`, only its own plans are compared, which judges its choice of kernel and tile.
    """
    own = [(choice, us) for choice, us in timed.times if backend is None or backend in choice]
    planner, times = timed.planner, sorted(own, key=lambda pair: pair[1])
    given: Choice = {} if backend is None else {backend: None}
    chosen = planner.dry_run(given).launches
    matching = (us for choice, us in times if planner.dry_run(choice).launches == chosen)
    return next((us / times[0][1] for us in matching), None)
