"""The command line: `fuselt info`, `fuselt check` and `fuselt bench`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from fuselt._cli import bench, check, info
from fuselt._cli.arguments import parse
from fuselt._cli.output import Report
from fuselt._errors import FuseltError

_INTERRUPTED = 130  # the shell's exit status for SIGINT


def _run(arguments: Namespace) -> Report:
    if arguments.command == "bench":
        layer = arguments.shape, arguments.dtype, arguments.activation
        return bench.run(*layer, tune=arguments.tune)
    return check.run() if arguments.command == "check" else info.run()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, or 1 if it failed. Mistyped arguments exit with 2."""
    arguments = parse(argv)
    try:
        report = _run(arguments)
    except (FuseltError, MemoryError) as error:
        print(f"fuselt {arguments.command}: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    try:
        print(json.dumps(report.record, indent=1) if arguments.json else report.text, flush=True)
    except BrokenPipeError:  # as under `| head`; stop Python from reporting it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if report.passed else 1
