"""Measure speed and memory, and compare them with the stored baseline."""

import argparse

from ..errors import UsageError
from .options import add_run_options, add_shard_option, add_target_option, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate perf` to its parser."""
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--accept", action="store_true", help="merge this run's cases into the baseline")
    baseline.add_argument("--require-baseline", action="store_true", help="exit 3 if a case has no baseline")
    parser.add_argument("--no-peers", action="store_false", dest="peers", help="do not time the peers")
    add_target_option(parser)
    add_shard_option(parser)
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Time the perf cases and compare them with the baseline, or with --accept store them. Return the exit code."""
    from ..adoption.driver.discovery import Discovery, add_adopted_cases
    from ..run.baseline import compare_with_baseline, measure_for_baseline, store_baseline
    from ..run.command_options import PerfOptions
    from ..run.recompiling import note_recompiling
    from ..run.running import open_run
    from ..run.timing import measure_ceilings

    options = build_options(PerfOptions, arguments)
    if options.accept and options.settings:
        raise UsageError("--accept cannot be used with --set: a baseline holds the manifest's own cases")
    if options.accept and options.shard:
        raise UsageError("--shard cannot be used with --accept, as each shard would write its own baseline")
    with open_run(options) as run:
        for testbed in run.testbeds():
            add_adopted_cases(run, Discovery(testbed))
            if options.accept:
                run.record(measure_for_baseline(testbed))
                measure_ceilings(testbed, testbed.cases)
                store_baseline(testbed, run.commit, run.started.date().isoformat())
            else:
                run.record(compare_with_baseline(testbed))
                note_recompiling(testbed, testbed.cases)
                measure_ceilings(testbed, testbed.cases)
    return run.exit_code
