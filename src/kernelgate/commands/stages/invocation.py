"""A command line → the workers that it asks for; a result → the command line that repeats it."""

import argparse
import os
import shlex

from ...errors import UsageError
from ...records.result import Result
from ...runner.pool import Pool
from ...runner.pools import Demand
from ...runner.supervisor import Limits


def demand_of(arguments: argparse.Namespace, sanitize: bool) -> Demand:
    debugging = arguments.pdb or arguments.show_output
    if debugging and arguments.workers:
        raise UsageError("--pdb and -s work only in this process; use --workers 0")
    workers = 0 if debugging else arguments.workers
    for flag in ("address", "gpu"):
        if workers == 0 and getattr(arguments, flag):
            raise UsageError(f"--workers 0 runs without Ray, so it cannot be used with --{flag}")
    if workers == 0 and sanitize:
        raise UsageError("--sanitize wraps worker processes, so it cannot be used with --workers 0, --pdb or -s")
    return Demand(
        device=None if arguments.device == "auto" else arguments.device,
        models=["all" if model.lower() == "all" else model for model in arguments.gpu],
        workers=workers,
        address=arguments.address or os.environ.get("RAY_ADDRESS") or None,
        wait=arguments.wait,
        limits=Limits(arguments.timeout, arguments.compile_timeout),
        sanitize=sanitize,
    )


def repeat_command(arguments: argparse.Namespace, pool: Pool, result: Result, sizes: dict[str, int]) -> str:
    words = ["kernelgate", result.kind]
    if result.kind == "perf" and arguments.command == "gate":
        words = ["kernelgate", "gate", "--base", arguments.base]
        words += ["--base-python", arguments.base_python] if arguments.base_python else []
    elif arguments.command == "calibrate":
        words = ["kernelgate", "calibrate"]
    words += ["--case", result.id, "--seed", str(arguments.seed), "--device", pool.device]
    words += ["--gpu", pool.model] if arguments.gpu and pool.model else []
    settings = [*arguments.set, *(f"{name}={size}" for name, size in sizes.items())]
    words += [word for setting in settings for word in ("--set", setting)]
    is_costed = result.kind == "perf" and pool.device == "cpu" and arguments.command != "calibrate"
    words += ["--target", arguments.target] if is_costed else []
    words += ["--sanitize"] if pool.sanitize else []
    for name in ("manifest", "address"):
        words += [f"--{name}", str(getattr(arguments, name))] if getattr(arguments, name) else []
    words += ["--timeout", f"{arguments.timeout:g}"] if "timed out" in result.message else []
    words += ["--compile-timeout", f"{arguments.compile_timeout:g}"] if "still compiling" in result.message else []
    return shlex.join(words)
