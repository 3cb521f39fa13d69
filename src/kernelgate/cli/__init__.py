"""The `kernelgate` command."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO, cast

from .. import interruption, redaction
from ..errors import ClusterLost, InfrastructureError, KernelgateError
from . import (
    adopt,
    bisect,
    calibrate,
    compare,
    correctness,
    dashboard,
    doctor,
    explore,
    export,
    gate,
    history,
    import_,
    init,
    list_,
    merge,
    mutate,
    perf,
    schema,
    watch,
)

_COMMANDS = {
    "adopt": adopt,
    "init": init,
    "list": list_,
    "correctness": correctness,
    "perf": perf,
    "gate": gate,
    "bisect": bisect,
    "watch": watch,
    "merge": merge,
    "explore": explore,
    "mutate": mutate,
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
    redaction.watch_environment()
    with (
        contextlib.redirect_stdout(cast(TextIO, redaction.CleanStream(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, redaction.CleanStream(sys.stderr))),
    ):
        return _run(sys.argv[1:] if argv is None else argv)


def _run(argv: Sequence[str]) -> int:
    for word in argv:  # before argparse can repeat one in an error
        if "://" in word:
            redaction.learn_credentials(word)
    arguments, others = (parser := _parser()).parse_known_args(argv)
    redaction.learn_credentials(getattr(arguments, "address", None) or "")  # it need not have a scheme
    if "passed_on" in arguments:
        arguments.passed_on = [word for word in others if word != "--"]
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    interruption.install_handlers()
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except KernelgateError as error:
        if isinstance(error, ClusterLost):
            _leave_at_once(str(error), error.exit_code)
        _complain(f"kernelgate: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        _leave_at_once("interrupted", 130)
    except Exception:
        _complain(traceback.format_exc().rstrip())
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


def _complain(text: str) -> None:
    from ..report.github import as_plain_text

    with contextlib.suppress(OSError):  # whoever read it may be gone
        sys.stdout.flush()
    print(as_plain_text(text), file=sys.stderr, flush=True)


def _leave_at_once(message: str, code: int) -> NoReturn:
    """Exit without Python's shutdown, in which Ray would wait for its cluster and then exit with 1."""
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        _complain(f"kernelgate: {message}")
    os._exit(code)
