"""Adds the flags that several commands share to their parsers, and turns the parsed flags into options."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..backends import device_kinds
from ..errors import UsageError
from ..records.case import BUILT_IN_CHECKS
from ..records.targets import CARDS, DEFAULT_TARGET, TargetChoice

if TYPE_CHECKING:
    from ..run.options import Options

_CommandOptions = TypeVar("_CommandOptions", bound="Options")

_TARGETS = (*CARDS, "none")
_CHECKS = [name for name in BUILT_IN_CHECKS if name != "sanitizer"]


def add_run_options(parser: argparse.ArgumentParser, has_manifest: bool = True) -> None:
    """Add the flags of a command that runs cases: which cases to run, and how and where to run them."""
    what = parser.add_argument_group("what to run")
    add_manifest_options(what, has_manifest)
    what.add_argument(
        "--case", action="append", default=[], dest="case_ids", metavar="ID", help="only the case with exactly this id"
    )
    what.add_argument("-k", default="", metavar="EXPR", dest="keyword", help="only ids that match, as in pytest")
    what.add_argument(
        "--lf", "--last-failed", action="store_true", dest="last_failed", help="only what failed last time"
    )
    if has_manifest:
        what.add_argument("--nightly", action="store_true", help='also the tables with tier = "nightly"')
    add_settings_option(what)

    how = parser.add_argument_group("how to run it")
    add_execution_options(how)
    add_resume_option(how)
    how.add_argument("-x", "--exitfirst", action="store_true", dest="exit_first", help="stop at the first failure")
    how.add_argument("--pdb", action="store_true", help="open the debugger on a failure; implies --workers 0")
    how.add_argument("-s", action="store_true", dest="show_output", help="show what kernels print; implies --workers 0")


def add_correctness_options(parser: argparse.ArgumentParser, has_manifest: bool = True) -> None:
    """Add the flags that the commands which check cases share: which checks to run, and all the run options."""
    group = parser.add_argument_group("checks")
    add_check_options(group)
    group.add_argument("--sanitize", action="store_true", help="run under compute-sanitizer, where it is installed")
    group.add_argument("--dump", action="store_true", help="save each failure's tensors in the --out folder")
    if has_manifest:
        group.add_argument("--coverage", action="store_true", help="also show what the cases reach of the kernels")
    add_target_option(parser)
    add_run_options(parser, has_manifest)


def add_resume_option(parser: argparse._ActionsContainer) -> None:
    """Add --resume, which finishes an aborted run."""
    parser.add_argument("--resume", action="store_true", help="finish the run that broke off in the --out folder")


def add_settings_option(parser: argparse._ActionsContainer) -> None:
    """Add --set KEY=VALUES to the parser. That flag replaces or adds a parameter of the manifest's test cases."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="KEY=VALUE[,VALUE]",
        help="replace or add a grid axis; repeatable",
    )


def add_shard_option(parser: argparse.ArgumentParser) -> None:
    """Add --shard, which runs one of several parts of the cases."""
    parser.add_argument(
        "--shard", type=_parse_shard, metavar="K/N", help="only the Kth of N shards; `merge` joins them"
    )


def add_execution_options(parser: argparse._ActionsContainer) -> None:
    """Add the flags that choose the device, the workers, the cluster, the time limits and the output folders."""
    parser.add_argument(
        "--device", choices=["auto", *device_kinds()], default="auto", help="default: a GPU if there is one"
    )
    parser.add_argument(
        "--workers",
        type=number_between(int, 0, 4096),
        metavar="N",
        help="worker processes (default: what the cores and the memory allow); 0 runs in this process, without Ray",
    )
    add_cluster_options(parser)
    parser.add_argument(
        "--gpu",
        dest="gpus",
        action="append",
        default=[],
        metavar="MODEL",
        help="such as H100, or all; repeatable (default: the commonest)",
    )
    parser.add_argument(
        "--timeout",
        type=number_between(float, 0.001, 1e6),
        default=300,
        metavar="SECONDS",
        help="for one call, less its compiling (default: 300)",
    )
    parser.add_argument(
        "--compile-timeout",
        type=number_between(float, 0.001, 1e6),
        default=1200,
        metavar="SECONDS",
        help="for one call's compiling (default: 1200)",
    )
    add_store_option(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the reports (default: .kernelgate/COMMAND)")
    add_verbose_option(parser)


def add_verbose_option(parser: argparse._ActionsContainer) -> None:
    """Add -v, which prints the whole report."""
    parser.add_argument("-v", "--verbose", action="store_true", help="print every detail, and not only 60 lines")


def add_manifest_options(parser: argparse._ActionsContainer, has_manifest: bool = True) -> None:
    """Add the flags that choose the manifest file, its operators and the random seed: --manifest, --op and --seed."""
    parser.add_argument(
        "--op", action="append", default=[], dest="ops", metavar="NAME", help="only this operator; repeatable"
    )
    add_project_options(parser, has_manifest)


def add_project_options(parser: argparse._ActionsContainer, has_manifest: bool = True) -> None:
    """Add --seed and --manifest, which are needed to load a project."""
    parser.add_argument(
        "--seed", type=number_between(int, 0, 2**62), default=0, metavar="N", help="for inputs and ranges"
    )
    if has_manifest:
        parser.add_argument(
            "--manifest", type=Path, metavar="FILE", help="default: suites/manifest.toml, here or above"
        )


def add_check_options(parser: argparse._ActionsContainer) -> None:
    """Add --check and --quick, which choose among the checks."""
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--check",
        action="append",
        dest="checks",
        metavar="NAME",
        help=f"only this one; repeatable: {', '.join(_CHECKS)}, or your own",
    )
    choice.add_argument(
        "--quick", action="store_const", const=["accuracy"], dest="checks", help="only values and gradients"
    )


def add_target_option(parser: argparse.ArgumentParser) -> None:
    """Add --target, which names a GPU architecture for which every launch is compiled."""
    parser.add_argument(
        "--target",
        action="append",
        dest="targets",
        metavar="NAME",
        type=_parse_target,
        help=f"compile every launch for this GPU, besides the manifest's; repeatable: {', '.join(_TARGETS)} "
        f"(default without a GPU: KERNELGATE_TARGET, else {DEFAULT_TARGET})",
    )


def add_cluster_options(parser: argparse._ActionsContainer) -> None:
    """Add --address and --wait, which say how to reach a Ray cluster."""
    parser.add_argument(
        "--address", metavar="ADDRESS", help="a Ray cluster (default: RAY_ADDRESS, else an embedded one)"
    )
    parser.add_argument(
        "--wait",
        type=number_between(float, 0, 1e6),
        default=300,
        metavar="SECONDS",
        help="for its nodes (default: 300)",
    )


def add_store_option(parser: argparse._ActionsContainer) -> None:
    """Add --store, the folder or URL of the history of runs."""
    parser.add_argument(
        "--store",
        default=os.environ.get("KERNELGATE_STORE") or None,
        metavar="DIR|URL",
        help="the history of runs (default: KERNELGATE_STORE, else .kernelgate/history)",
    )


def add_branch_option(parser: argparse.ArgumentParser) -> None:
    """Add --branch, the git branch whose history is shown."""
    parser.add_argument("--branch", metavar="NAME", help="the branch to follow (default: the remote's own, or main)")


def build_options(
    options_class: type[_CommandOptions], arguments: argparse.Namespace, **overrides: Any
) -> _CommandOptions:
    """Convert the parsed command line `arguments` into an instance of `options_class`, a command's frozen options.

    Each argument becomes the field of the same name. `overrides` sets further fields, or replaces those.
    """
    fields: dict[str, Any] = {}
    for name, value in vars(arguments).items():
        fields[name] = tuple(value) if isinstance(value, list) else value
    if fields.get("device") == "auto":
        fields["device"] = None
    if "targets" in fields:
        fields["targets"] = _choose_targets(fields["targets"] or ())
    return options_class(**(fields | overrides))


def find_store(arguments: argparse.Namespace) -> Path:
    """Return the store that --store names, or else the history in the current project's state folder."""
    from ..store.files import locate

    return locate(arguments.store) if arguments.store else find_state_folder() / "history"


def find_state_folder() -> Path:
    """Return the folder that holds the current project's history and caches, usually its .kernelgate."""
    from ..run import outputs

    return outputs.state_folder(find_project_root())


def find_project_root() -> Path:
    """Return the nearest folder at or above the working directory that has a manifest, or else the directory itself."""
    from ..manifest.project import find_manifest

    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if find_manifest(folder)), here)


def _parse_shard(text: str) -> tuple[int, int]:
    """Parse the K/N of --shard into the shard's number and the number of shards."""
    found = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(
            f"expected K/N with K from 1 to N and N below 10,000, such as 2/4; got {text!r}"
        )
    return int(found[1]), int(found[2])


def _choose_targets(flags: tuple[Any, ...]) -> TargetChoice:
    """Return what the values of --target and KERNELGATE_TARGET ask for. Raise UsageError if that makes no sense."""
    if "none" in flags and set(flags) != {"none"}:
        raise UsageError("--target none cannot be used with another --target")
    if "none" in flags:
        return TargetChoice(is_off=True)
    if flags:
        return TargetChoice(tuple(dict.fromkeys(flags)))
    default: Any = os.environ.get("KERNELGATE_TARGET") or DEFAULT_TARGET
    if default not in _TARGETS:
        raise UsageError(f"KERNELGATE_TARGET: expected one of {', '.join(_TARGETS)}, got {default!r}")
    return TargetChoice(default=None if default == "none" else default)


def _parse_target(text: str) -> str:
    """Return the value of --target unchanged, or raise ArgumentTypeError if it is no known compile target."""
    if text not in _TARGETS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_TARGETS)}, got {text!r}")
    return text


def number_between(convert: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    """Return an argparse type that converts a word with `int` or `float`, and accepts only `least` to `most`."""

    def parse_number(text: str) -> float:
        """Convert a word to a number. Raise ArgumentTypeError if it is none, or is out of range."""
        try:
            value = convert(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if convert is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} from {least:g} to {most:g}, got {text!r}")
        return value

    return parse_number
