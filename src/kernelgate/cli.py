"""The `kernelgate` command."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from .commands import (
    calibrate,
    compare,
    correctness,
    dashboard,
    doctor,
    export,
    gate,
    history,
    import_,
    init,
    list_,
    perf,
    schema,
)
from .errors import ClusterLost, InfrastructureError, KernelgateError

_COMMANDS = {
    "init": init,
    "list": list_,
    "correctness": correctness,
    "perf": perf,
    "gate": gate,
    "calibrate": calibrate,
    "compare": compare,
    "doctor": doctor,
    "dashboard": dashboard,
    "history": history,
    "import": import_,
    "export": export,
    "schema": schema,
}
_EXIT_CODES = """exit codes:
  0  passed
  1  a wrong result, a crashing or hanging kernel, or a regression
  2  bad arguments, manifest or stored file; an empty selection
  3  undecided: something that should have been checked or compared was not"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except KernelgateError as error:
        print(f"kernelgate: {error}", file=sys.stderr)
        if isinstance(error, ClusterLost):  # on the way out, Ray would wait for it and then exit with 1
            sys.stdout.flush()
            os._exit(error.exit_code)
        return error.exit_code
    except KeyboardInterrupt:
        print("kernelgate: interrupted", file=sys.stderr)
        return 130
    except Exception:
        traceback.print_exc()
        return InfrastructureError.exit_code  # Python's own 1 would blame the kernel


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernelgate",
        description="Guards GPU kernels against wrong results and slowdowns.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # No abbreviations: a later flag could make one ambiguous.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt
