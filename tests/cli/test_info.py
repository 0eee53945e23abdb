"""`fuselt info`."""

import dataclasses
from pathlib import Path

import pytest

import fuselt
from fuselt._backends.cublas.defects import DEFECTS
from fuselt._cli import info
from fuselt._cli.machine import Gpu
from fuselt._tuning.keys import section_of
from fuselt._tuning.store import Store
from support import gpu, planning

AMPERE = Gpu("Some GPU", (8, 0), 108, 40 << 30, (13, 0))


@pytest.fixture
def on_ampere(monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(info, "current_gpu", lambda: AMPERE)
    monkeypatch.setattr(info, "current_target", lambda: planning.AMPERE)


@pytest.mark.usefixtures("no_gpu")
def test_with_no_gpu_it_gives_the_remedy_and_every_defect(command):
    status, out, _ = command("info")
    assert status == 0
    assert "Install a driver" in out
    assert all(defect.name in out for defect in DEFECTS)
    record = command("info --json").record
    assert record["gpu"] is None
    assert {defect["applies"] for defect in record["defects"]} == {None}


def test_it_names_the_libraries_that_are_loaded(command):
    pytest.importorskip("cupy")
    software = command("info --json").record["software"]
    assert software["cublasLt"]["version"] == "{}.{}.{}".format(*fuselt.lt.version())
    for name in ("cublasLt", "cublas", "nvrtc"):
        assert Path(software[name]["path"]).name.startswith(f"lib{name}.so")
    assert all(Path(found["path"]).exists() for found in software.values())


def test_it_shows_the_options_in_force(command):
    with fuselt.options(fp32_precision="tf32", tuning_cache=None) as options:
        record = command("info --json").record
        assert "Tuning file: none" in command("info").out
    assert record["options"] == dataclasses.asdict(options)


@pytest.mark.usefixtures("on_ampere")
def test_it_lists_only_the_defects_of_this_gpu(command):
    out = command("info").out
    assert "Some GPU (sm_80, 108 multiprocessors, 40 GiB" in out
    assert "relu-loses-nan" in out
    assert "split-k-tail" not in out


@pytest.mark.parametrize(("version", "is_listed"), [((12, 9), True), ((13, 3), False)])
@pytest.mark.usefixtures("on_ampere")
def test_it_lists_the_defect_of_an_older_nvrtc(command, monkeypatch, version, is_listed):
    monkeypatch.setattr(info, "nvrtc_version", lambda: version)
    assert ("nvrtc-divergence" in command("info").out) == is_listed


@pytest.mark.usefixtures("on_ampere")
def test_it_says_whether_the_tuning_file_has_choices_for_here(command, tmp_path):
    def tuning_file():
        return command("info --json").record["tuning_file"]

    with fuselt.options(tuning_cache=tmp_path) as options:
        assert not tuning_file()["has_choices_for_here"]
        section = section_of(planning.AMPERE, options)
        Store(tmp_path).put(section, "a problem", {})
        assert tuning_file()["has_choices_for_here"]
        assert Path(tuning_file()["path"]).is_file()


def test_a_damaged_tuning_file_is_reported(command, tmp_path):
    (tmp_path / "tuning.json").write_text("{")
    with fuselt.options(tuning_cache=tmp_path):
        status, out, err = command("info")
    assert (status, err) == (0, "")
    assert "not valid JSON" in out


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_on_the_gpu(command):
    record = command("info --json").record
    assert record["problems"] == []
    assert "{}{}".format(*record["gpu"]["capability"]) == str(gpu.capability())
    assert None not in {defect["applies"] for defect in record["defects"]}
    assert record["gpu"]["name"] in command("info").out
