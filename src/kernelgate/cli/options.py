"""The options that several commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends import kinds
from ..records.case import BUILT_IN_CHECKS, Kind
from ..records.measurement import SHARED_BYTES

if TYPE_CHECKING:
    from ..run.options import Options

_TARGETS = (*SHARED_BYTES, "none")
_CHECKS = [name for name in BUILT_IN_CHECKS if name != "sanitizer"]


def add_run_options(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to run")
    add_manifest_options(what)
    what.add_argument(
        "--case", action="append", default=[], dest="case_ids", metavar="ID", help="only the case with exactly this id"
    )
    what.add_argument("-k", default="", metavar="EXPR", dest="keyword", help="only ids that match, as in pytest")
    what.add_argument(
        "--lf", "--last-failed", action="store_true", dest="last_failed", help="only what failed last time"
    )
    what.add_argument("--nightly", action="store_true", help='also the tables with tier = "nightly"')
    add_settings_option(what)

    how = parser.add_argument_group("how to run it")
    add_how_options(how)
    add_resume_option(how)
    how.add_argument("-x", "--exitfirst", action="store_true", dest="exit_first", help="stop at the first failure")
    how.add_argument("--pdb", action="store_true", help="open the debugger on a failure; implies --workers 0")
    how.add_argument("-s", action="store_true", dest="show_output", help="show what kernels print; implies --workers 0")


def add_resume_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--resume", action="store_true", help="finish the run that broke off in the --out folder")


def add_settings_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="KEY=VALUE[,VALUE]",
        help="replace or add a grid axis; repeatable",
    )


def add_shard_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shard", type=_shard, metavar="K/N", help="only the Kth of N shares; `merge` joins them")


def add_how_options(how: argparse._ActionsContainer) -> None:
    how.add_argument("--device", choices=["auto", *kinds()], default="auto", help="default: a GPU if there is one")
    how.add_argument(
        "--workers",
        type=number(int, 0, 4096),
        metavar="N",
        help="worker processes (default: about one a core); 0 runs in this process, without Ray",
    )
    add_cluster_options(how)
    how.add_argument(
        "--gpu",
        dest="gpus",
        action="append",
        default=[],
        metavar="MODEL",
        help="such as H100, or all; repeatable (default: the commonest)",
    )
    how.add_argument(
        "--timeout",
        type=number(float, 0.001, 1e6),
        default=300,
        metavar="SECONDS",
        help="for one call, less its compiling (default: 300)",
    )
    how.add_argument(
        "--compile-timeout",
        type=number(float, 0.001, 1e6),
        default=1200,
        metavar="SECONDS",
        help="for one call's compiling (default: 1200)",
    )
    add_store_option(how)
    how.add_argument("--out", type=Path, metavar="DIR", help="for the reports (default: .kernelgate/COMMAND)")


def add_manifest_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--op", action="append", default=[], dest="ops", metavar="NAME", help="only this operator; repeatable"
    )
    add_project_options(parser)


def add_project_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--seed", type=number(int, 0, 2**62), default=0, metavar="N", help="for inputs and ranges")
    parser.add_argument("--manifest", type=Path, metavar="FILE", help="default: suites/manifest.toml, here or above")


def add_check_options(parser: argparse._ActionsContainer) -> None:
    some = parser.add_mutually_exclusive_group()
    some.add_argument(
        "--check",
        action="append",
        dest="checks",
        metavar="NAME",
        help=f"only this one; repeatable: {', '.join(_CHECKS)}, or your own",
    )
    some.add_argument(
        "--quick", action="store_const", const=["accuracy"], dest="checks", help="only values and gradients"
    )


def add_target_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        metavar="|".join(_TARGETS),
        default=os.environ.get("KERNELGATE_TARGET") or "sm_90",
        type=_target,
        help="without a GPU, compile the kernels for this one (default: KERNELGATE_TARGET, else sm_90)",
    )


def add_cluster_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--address", metavar="ADDRESS", help="a Ray cluster (default: RAY_ADDRESS, else an embedded one)"
    )
    parser.add_argument(
        "--wait", type=number(float, 0, 1e6), default=300, metavar="SECONDS", help="for its nodes (default: 300)"
    )


def add_store_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--store",
        default=os.environ.get("KERNELGATE_STORE") or None,
        metavar="DIR|URL",
        help="the history of runs (default: KERNELGATE_STORE, else .kernelgate/history)",
    )


def add_branch_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--branch", metavar="NAME", help="the branch to follow (default: the remote's own, or main)")


def options_of(arguments: argparse.Namespace, *case_kinds: Kind) -> "Options":
    """Freeze the arguments of a command that runs cases."""
    from ..run.options import Options

    given: dict[str, Any] = {name: tuple(it) if isinstance(it, list) else it for name, it in vars(arguments).items()}
    given |= {name: None for name, absent in (("device", "auto"), ("target", "none")) if given.get(name) == absent}
    return Options(kinds=case_kinds, **given)


def store_of(arguments: argparse.Namespace) -> Path:
    """Find the store: by default the project's, or outside a project, this folder's."""
    from ..store.files import locate

    return locate(arguments.store) if arguments.store else state_folder() / "history"


def state_folder() -> Path:
    from ..run import outputs

    return outputs.state_folder(project_root())


def project_root() -> Path:
    """Find the project that this folder lies in, or else take the folder itself."""
    from ..manifest.project import manifest_of

    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if manifest_of(folder)), here)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(
            f"expected K/N with K from 1 to N and N below 10,000, such as 2/4; got {text!r}"
        )
    return int(found[1]), int(found[2])


def _target(text: str) -> str:
    if text not in _TARGETS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_TARGETS)}, got {text!r}")
    return text


def number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} from {least:g} to {most:g}, got {text!r}")
        return value

    return parse
