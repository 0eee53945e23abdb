"""The files of timings, one for each model of GPU. They let anyone refit or check with no GPU."""

import json
import lzma
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.calibration.samples import Described, Planner, Sample
from fuselt._plan.builder import Choice
from fuselt._plan.target import Target
from fuselt._tuning.store import decode_choice, encode_choice

FOLDER = Path(__file__).with_name("timings")


class Timed(NamedTuple):
    """One sample, with the microseconds that it took on one GPU under each choice."""

    target: Target
    sample: Sample
    is_fitted: bool  # otherwise it is held out, to judge the fit
    times: list[tuple[Choice, float]]

    @property
    def planner(self) -> Planner:
        return Planner(Described(self.target), self.sample)


def _folder_of(capability: tuple[int, int]) -> Path:
    return FOLDER / "sm_{}{}".format(*capability)


def save(timed: list[Timed]) -> None:
    """Write the file of the GPU that all of these were timed on."""
    target = timed[0].target
    rows = [
        [sample, is_fitted, [[encode_choice(choice), round(us, 2)] for choice, us in times]]
        for _, sample, is_fitted, times in timed
    ]
    path = _folder_of(target.capability) / (re.sub(r"\W+", "-", target.name) + ".json.xz")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(json.dumps({"gpu": target._asdict(), "calls": rows}).encode()))


def _choice_of(record: dict[str, Any]) -> Choice | None:
    """Unlike a tuned choice, this one also names the rewrites inside a backend."""
    configs = decode_choice({name: fields for name, fields in record.items() if fields is not None})
    return None if configs is None else {name: configs.get(name) for name in record}


def load(capability: tuple[int, int]) -> list[Timed]:
    """Read the timings of every GPU of one architecture, less those of any kernel that is gone."""
    timed = []
    for path in sorted(_folder_of(capability).glob("*.json.xz")):
        document = json.loads(lzma.decompress(path.read_bytes()))
        gpu = {name: tuple(v) if isinstance(v, list) else v for name, v in document["gpu"].items()}
        for sample, is_fitted, records in document["calls"]:
            decoded = ((_choice_of(record), us) for record, us in records)
            times = [(choice, us) for choice, us in decoded if choice is not None]
            timed.append(Timed(Target(**gpu), Sample(*sample), is_fitted, times))
    held_out = {str(each.sample) for each in timed if not each.is_fitted}
    return [t._replace(is_fitted=str(t.sample) not in held_out) for t in timed if t.times]
