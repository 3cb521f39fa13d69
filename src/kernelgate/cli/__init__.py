"""Parses the `kernelgate` command line, runs the command, and turns its errors into exit codes.

Each command has a module with `add_arguments` and `run`, whose docstring is the command's help text. They import the
heavy parts of kernelgate only inside `run`, so that --help and mistyped flags answer at once.
"""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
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
    verify,
    watch,
)

_COMMANDS = {
    "verify": verify,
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
    """Run the command that `argv` or `sys.argv` names, with secrets removed from its output. Return its exit code."""
    redaction.watch_environment()
    with (
        contextlib.redirect_stdout(cast(TextIO, redaction.RedactingStream(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, redaction.RedactingStream(sys.stderr))),
    ):
        return _run_command(sys.argv[1:] if argv is None else argv)


def _run_command(argv: Sequence[str]) -> int:
    """Parse the arguments and run their command. Return its exit code, or print its error and return that error's."""
    arguments = _parse_arguments(argv)
    interruption.install_handlers()
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except KernelgateError as error:
        if isinstance(error, ClusterLost):
            _exit_immediately(str(error), error.exit_code)
        _print_error(f"kernelgate: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        _exit_immediately("interrupted", 130)
    except Exception:
        _print_error(traceback.format_exc().rstrip())
        return InfrastructureError.exit_code  # Python's own 1 would blame the kernel


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line and return its arguments. Any credentials in it are registered, so no output shows them.

    A command that runs the project's tests collects all unknown words in `pytest_arguments`, to pass them to pytest.
    For any other command they are an error.
    """
    for word in argv:  # before argparse can repeat one in an error
        if "://" in word:
            redaction.learn_credentials(word)
    parser = _build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    redaction.learn_credentials(getattr(arguments, "address", None) or "")  # it need not have a scheme
    if "pytest_arguments" in arguments:
        arguments.pytest_arguments = [word for word in unknown if word != "--"]
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def _find_version() -> str:
    """Return the version of the installed kernelgate, or a remark if it runs from a checkout that is not installed."""
    try:
        return metadata.version("kernelgate")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _build_parser() -> argparse.ArgumentParser:
    """Build the argument parser, with a subparser for each command."""
    parser = argparse.ArgumentParser(
        prog="kernelgate",
        description="Guards GPU kernels against wrong results and slowdowns.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kernelgate {_find_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # No abbreviations: a later flag could make one ambiguous.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def _print_error(text: str) -> None:
    """Print a message to standard error, after flushing standard output.

    On GitHub Actions the text is wrapped, so that none of it is taken for a workflow command.
    """
    from ..report.github import shield_from_commands

    with contextlib.suppress(OSError):  # whoever read it may be gone
        sys.stdout.flush()
    print(shield_from_commands(text), file=sys.stderr, flush=True)


def _exit_immediately(message: str, code: int) -> NoReturn:
    """Print a message and exit without Python's shutdown, in which Ray would wait for its cluster and exit with 1."""
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        _print_error(f"kernelgate: {message}")
    os._exit(code)
