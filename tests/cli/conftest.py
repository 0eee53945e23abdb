import json
from typing import NamedTuple

import pytest

from fuselt import LibraryNotFoundError
from fuselt._cli import machine, main
from fuselt._libraries import installation


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def record(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def command(capsys):
    """Return a function that runs a command line in this process."""

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return Ended(status, *capsys.readouterr())

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise LibraryNotFoundError("No GPU can be used.\nInstall a driver.")

    monkeypatch.setattr(machine, "require_gpu", refuse)
    monkeypatch.setattr(installation, "has_gpu", lambda: False)
