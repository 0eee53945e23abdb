"""Times generated calls on this GPU, and writes the chooser's coefficients for its architecture.

It writes two files to commit: the coefficients, in the package, and the timings, against which the
tests check the chooser. With --refit it needs no GPU, and fits the committed timings again.
"""

import argparse
import json
import statistics
import sys

from benchmarks.calibration import timings
from benchmarks.calibration.fitting import Table, fit
from benchmarks.calibration.generating import generate
from benchmarks.calibration.judging import loss_of
from benchmarks.calibration.timings import Timed
from fuselt._plan import calibration

FITTED_SEED, HELD_OUT_SEED = 101, 31  # the second is also the broad benchmark's


def time_this_gpu(calls: int) -> tuple[int, int]:
    """Write this GPU's timings, and return its compute capability."""
    from benchmarks.calibration.measuring import measure
    from fuselt._runtime.device import current_target

    held_out = {str(sample): sample for sample in generate(calls // 3, HELD_OUT_SEED)}
    by_name = {str(sample): sample for sample in generate(calls, FITTED_SEED)} | held_out
    target, samples = current_target(), [*by_name.values()]
    measured = ((samples[index], times) for index, times in sorted(measure(samples).items()))
    timings.save([Timed(target, s, str(s) not in held_out, times) for s, times in measured])
    return target.capability


def write_coefficients(capability: tuple[int, int], timed: list[Timed]) -> None:
    start = calibration.coefficients_for(capability)
    start = start or calibration.coefficients_for(calibration.BORROWED)
    gpus = {"{}, cuBLAS {}.{}.{}".format(t.target.name, *t.target.cublas_version) for t in timed}
    document = {"gpus": sorted(gpus), "kernels": fit(Table(timed), start)}
    calibration.file_for(capability).write_text(json.dumps(document, indent=1) + "\n")
    calibration.coefficients_for.cache_clear()


def report(held_out: list[Timed]) -> None:
    for name in sorted({each.target.name for each in held_out}):
        judgements = [(loss_of(t), str(t.sample)) for t in held_out if t.target.name == name]
        losses = [(loss, sample) for loss, sample in judgements if loss]
        mean = statistics.geometric_mean(loss for loss, _ in losses)
        print(f"{name}: on {len(losses)} held-out calls, chosen / best is {mean:.3f} on average.")
        print(f"The chosen plan of {len(judgements) - len(losses)} more was not timed. The worst:")
        for loss, sample in sorted(losses, reverse=True)[:8]:
            print(f"{loss:6.2f}  {sample}")


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--calls", type=int, default=5400, help="how many to fit")
    cli.add_argument("--refit", metavar="CAPABILITY", help="such as 9.0")
    arguments = cli.parse_args()
    if arguments.refit:
        major, minor = map(int, arguments.refit.split("."))
    else:
        major, minor = time_this_gpu(arguments.calls)
    timed = timings.load((major, minor))
    write_coefficients((major, minor), [each for each in timed if each.is_fitted])
    report([each for each in timed if not each.is_fitted])
    return 0


if __name__ == "__main__":
    sys.exit(main())
