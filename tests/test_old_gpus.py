"""Asking the driver for its GPUs, and sending those that CUDA 13 has dropped to CUDA 12."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_python
from support.processes import build_library

COMMON = Path(__file__).parents[1] / "scripts" / "common.sh"
DRIVER = """
    static const int gpus[] = {GPUS};
    enum { COUNT = sizeof gpus / sizeof *gpus - 1, NOT_INITIALIZED = 3, NO_DEVICE = 100 };
    static int ready;
    int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
    int cuInit(unsigned flags) { ready = COUNT; return ready ? 0 : NO_DEVICE; }
    int cuDeviceGetCount(int* count) { return ready ? (*count = COUNT, 0) : NOT_INITIALIZED; }
    int cuDeviceGet(int* device, int index) { *device = index; return 0; }
    int cuDeviceGetAttribute(int* value, int which, int device) {
        *value = which == 75 ? gpus[device] / 10 : which == 76 ? gpus[device] % 10 : -1;
        return 0;
    }
"""
# A stand-in, so that the outcome does not depend on which CuPy is installed.
CUPY = """
        import sys
        from unittest.mock import Mock
        from fuselt import LibraryNotFoundError
        from fuselt._libraries import installation

        cupy = sys.modules["cupy"] = Mock(__version__="14.2.0")
        cupy.cuda.driver.get_build_version.return_value = {build}
        cupy.cuda.runtime.driverGetVersion.return_value = {driver}
        cupy.cuda.runtime.CUDARuntimeError = OSError

        def say(call):
            try:
                print(call())
            except LibraryNotFoundError as error:
                print(error)

        say(installation.require_gpu)
        say(installation.install_hint)
        cupy.__version__ = "13.6.0"
        say(installation._import_cupy)
        sys.modules["cupy"] = None
        say(installation._import_cupy)
"""


@pytest.fixture
def fake_driver(tmp_path):
    """Return a function that builds a driver, and gives the variable that puts it first."""

    def build(version, gpus):
        listed = ",".join(map(str, [*gpus, 0]))  # C has no empty arrays
        source = f"#define VERSION {version}\n#define GPUS {listed}\n{DRIVER}"
        build_library(tmp_path / "libcuda.so.1", source)
        folders = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
        return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}

    return build


@pytest.mark.parametrize(
    ("version", "gpus", "override", "extra"),
    [
        (13000, [70], "", "cu12"),
        (13000, [61], "", "cu12"),
        (13000, [90, 70], "", "cu12"),
        (13000, [75], "", "cu13"),
        (13020, [80, 120], "", "cu13"),
        (13000, [], "", "cu13"),
        (12080, [90], "", "cu12"),
        (13000, [70], "13", "cu13"),
    ],
)
def test_the_scripts_choice(fake_driver, version, gpus, override, extra):
    variables = {"PYTHON": sys.executable, "FUSELT_CUDA": override, **fake_driver(version, gpus)}
    command = ["bash", "-euc", 'source "$1"; cuda_extra', "bash", COMMON]
    assert subprocess.check_output(command, env=os.environ | variables, text=True) == f"{extra}\n"


@pytest.mark.parametrize("driver", [12080, 13000])
def test_no_message_sends_a_dropped_gpu_to_cuda_13(fake_driver, driver):
    process = run_python(CUPY.format(build=13000, driver=driver), **fake_driver(driver, [70]))
    messages = process.stdout.splitlines()
    assert len(messages) == 4
    for message in messages:
        assert "compute capability 7.0" in message
        assert ".[cu12]" in message
        assert "cu13" not in message


@pytest.mark.parametrize(("build", "gpus"), [(12090, [70]), (13000, [75]), (13000, [70, 90])])
def test_one_usable_gpu_is_enough(fake_driver, build, gpus):
    process = run_python(CUPY.format(build=build, driver=13000), **fake_driver(13000, gpus))
    refusal, hint, *_ = process.stdout.splitlines()
    assert refusal == "None"
    assert f".[cu{build // 1000}]" in hint


HAS_GPU = """
    import sys
    from fuselt._libraries.installation import has_gpu
    print(has_gpu(), "cupy" in sys.modules)
"""


@pytest.mark.parametrize("gpus", [[], [90], [70, 90]])
def test_has_gpu_asks_the_driver_and_not_cupy(fake_driver, gpus):
    assert run_python(HAS_GPU, **fake_driver(13000, gpus)).stdout == f"{bool(gpus)} False\n"


def test_has_gpu_with_a_driver_that_cannot_be_loaded(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    folders = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
    assert run_python(HAS_GPU, LD_LIBRARY_PATH=os.pathsep.join(folders)).stdout == "False False\n"
