"""Running test code in other threads and processes, and the C compiler."""

import os
import pathlib
import shlex
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import fuselt


def run_threads(count, work):
    """Start `work(index)` in `count` threads at the same moment, and return their results."""
    barrier = threading.Barrier(count)

    def start(index):
        barrier.wait(timeout=60)
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


def run_python(code, *, check=True, **environment):
    """Run `code` in a new interpreter that can import fuselt and `support`.

    Keywords set environment variables, or remove them if None. With `check`, the process must
    succeed with no fallback, and with no exception at exit or in another thread.
    """
    roots = [pathlib.Path(file).resolve().parents[1] for file in (fuselt.__file__, __file__)]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, roots)]))
    variables = {**os.environ, "PYTHONPATH": path, **environment}
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    if check:
        assert process.returncode == 0, process.stderr
        for complaint in ("Traceback", "Exception ignored", "FallbackWarning"):
            assert complaint not in process.stderr, process.stderr
    return process


def build_library(path, source="int unused;"):
    """Compile C source into a shared library at `path`, and return that."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path]
    subprocess.run([*compiler, *flags], input=source, text=True, check=True)
    return path
