"""Builds the command line that a report gives for repeating one result."""

import json
import shlex
from collections.abc import Mapping

from ..execution.pool import Pool
from ..records.result import Reason, Result
from .options import Options


def build_repeat_command(options: Options, pool: Pool, result: Result, overrides: Mapping[str, object]) -> str:
    """Return the command line that runs the case of `result` again, with the same seed, device and flags.

    `overrides` holds the parameters that must be given with --set, since the manifest has no case with those values.
    """
    words = options.repeat_prefix(result)
    words += ["--case", result.id, "--seed", str(options.seed), "--device", pool.kind.name]
    if options.gpus and pool.model:
        words += ["--gpu", pool.model]
    for setting in options.settings:
        words += ["--set", setting]
    for name, value in overrides.items():
        text = value if str(value).isidentifier() else json.dumps(value)
        words += ["--set", f"{name}={text}"]
    if options.accepts_target:
        for target in _list_target_flags(pool):
            words += ["--target", target]
    if options.sanitize:
        words.append("--sanitize")
    if options.manifest:
        words += ["--manifest", str(options.manifest)]
    if options.address:
        words += ["--address", options.address]
    if result.reason == Reason.TIMED_OUT:
        words += ["--timeout", f"{options.timeout:g}", "--compile-timeout", f"{options.compile_timeout:g}"]
    return shlex.join(words)


def _list_target_flags(pool: Pool) -> list[str]:
    """List the values of --target with which another command compiles for what this pool's run does."""
    choice = pool.targets
    if choice.is_off:
        return ["none"]
    # As a flag, the default would not give way to the manifest's targets.
    if choice.flagged or not pool.is_interpreted or pool.has_listed_targets:
        return list(choice.flagged)
    return [choice.default or "none"]
