"""The files that users stored with each release, and the checks that the releases share."""

import json
import pathlib
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import fuselt
from fuselt._planner.routes import STORED_REWRITES
from fuselt._tuning.choices import TunedChoices
from fuselt._tuning.keys import section_of
from fuselt._tuning.store import Store
from support import assert_equal, each, fetch, relative_error, widen
from support.planning import Script, preferring
from support.planning_runs import World
from support.tuned_calls import TUNED_CALLS

on_both = each("module", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])


class Release(NamedTuple):
    version: str

    @property
    def folder(self):
        return pathlib.Path(__file__).with_name(self.version)

    def unpickled(self, name):
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())

    def install_tuning_file(self, folder, target):
        """Copy the tuning file as if it had been made on `target`. Return its records, by key."""
        document = json.loads((self.folder / "tuning.json").read_text())
        machine = section_of(target, fuselt.Options()).rpartition(" | ")[0]
        sections = {
            f"{machine} | {section.rpartition(' | ')[2]}": choices
            for section, choices in document["choices"].items()
        }
        (folder / "tuning.json").write_text(json.dumps(document | {"choices": sections}))
        return {key: record for records in sections.values() for key, record in records.items()}


def assert_same_result(y, stored, *others):
    """Check a layer's result against one that the release gave, within one rounding."""
    assert (type(y), y.dtype) == (type(stored), stored.dtype)
    one_rounding = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-22}[y.dtype.name]
    assert min(relative_error(y, widen(fetch(old))) for old in (stored, *others)) <= one_rounding


def assert_opens_whole(case):
    """Check a `Quantized` against the fields and the values that were stored beside it."""
    quantized, (data, scale, *names) = case["quantized"], case["fields"]
    assert [quantized.format, quantized.dtype] == names
    assert_equal(quantized.data, fetch(data))
    assert_equal(quantized.scale, fetch(scale))
    assert_equal(quantized.dequantize(), fetch(case["values"]))


def choices_found(folder, monkeypatch):
    """Plan every tuned call for a scripted H100. Return what the tuning file gave, by key."""
    found, get = {}, Store.get

    def watched(store, section, key):
        found[key] = get(store, section, key)
        return found[key]

    def choose(problem):
        return TunedChoices(Script(), fuselt.get_options(), may_tune=False)(problem)

    monkeypatch.setattr(Store, "get", watched)
    # The releases tuned the product that is left once quantising or saving is taken out.
    with (
        fuselt.options(tuning_cache=folder),
        preferring(dict.fromkeys(STORED_REWRITES)),
        World().interpreting(choose),
    ):
        for call in TUNED_CALLS.values():
            call(np.asarray)
    return found


# Their releases tuned only the product inside these calls. Now the whole call has a key too.
TUNED_AS_A_WHOLE = ("fp8", "int8")


def keys_tuned(caplog):
    return {record.args[0] for record in caplog.records if record.name == "fuselt.tuning"}
