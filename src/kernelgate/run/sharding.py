"""Splits a run's cases into shards that need no communication with one another, and joins the shards' runs."""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from ..errors import UsageError
from ..judging.case import pick_worse_result
from ..judging.plan import merge_plans
from ..judging.run import judge_run
from ..records.case import Case
from ..records.coverage import Line
from ..records.plan import Plan
from ..records.result import Gap, Reason, Result
from ..records.run import Ceilings, Run, Shard
from .options import Options
from .timing import point_of


def assign_shard(options: Options, cases: Sequence[Case], code_digests: Mapping[str, str], plan: Plan) -> Shard:
    """Split `cases` round-robin among N parallel jobs, and return a record of this job's share under --shard K/N.

    For merging the jobs' results later, it also holds `plan`, which is what this job must judge, and digests of what
    all jobs must agree on: the cases, the flags, and the project's files as `code_digests` gives them.

    Neighbours in the manifest take about as long as one another, so the shards do too. Measured durations would balance
    them better, but may change between the start of one shard and the next.
    """
    assert options.shard
    number, count = options.shard
    # The modes of a perf case share their compiled code, so they stay together.
    group_by_id = {case.id: point_of(case) if case.mode else case.id for case in cases}
    shard_by_group = dict(zip(dict.fromkeys(group_by_id.values()), itertools.cycle(range(1, count + 1))))
    places = {case.id: place for place, case in enumerate(cases) if shard_by_group[group_by_id[case.id]] == number}
    common = {
        "code": sorted(code_digests.items()),
        "cases": [case.id for case in cases],
        "flags": options.verdict_flags,
    }
    digests = {name: hashlib.sha256(repr(value).encode()).hexdigest()[:16] for name, value in common.items()}
    return Shard(number, count, digests, len(cases), places, plan)


def merge_shards(runs_by_file: Mapping[str, Run]) -> tuple[Run, Plan]:
    """Join the shards' runs into the run that a single job would have made, and return it with its plan."""
    shards = _require_shards_of_one_run(runs_by_file)
    runs = list(runs_by_file.values())
    count, case_count = shards[0].count, shards[0].total
    places: dict[str, int] = {}
    for shard in shards:
        places |= shard.places
    plan = merge_plans([shard.plan for shard in shards])
    results = sorted(_keep_worst_results(runs, plan), key=lambda result: places.get(result.id, len(places)))

    absent = sorted(set(range(1, count + 1)) - {shard.number for shard in shards})
    gaps = [gap for run in runs for gap in run.gaps]
    gaps += _describe_missing_cases(absent, count, case_count - len(places), case_count)
    judgement = judge_run(plan, results, gaps, is_whole=not absent)

    scope = runs[0].scope
    if scope:
        is_cut_short = len(places) < case_count or any(run.scope and run.scope.is_cut_short for run in runs)
        scope = replace(scope, is_cut_short=is_cut_short)
    timeline = []
    for run, shard in zip(runs, shards, strict=True):
        timeline += [replace(span, worker=f"shard {shard.number}, {span.worker}") for span in run.timeline]
    environment, *other_environments = {run.environment.hardware: run.environment for run in runs}.values()
    whole = replace(
        runs[0],
        verdict=judgement.verdict,
        reasons=judgement.reasons,
        gaps=judgement.gaps,
        notes_by_topic=list(dict.fromkeys(note for run in runs for note in run.notes_by_topic)),
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        review=list(dict.fromkeys(line for run in runs for line in run.review)),
        dirty=any(run.dirty for run in runs),
        started=min(run.started for run in runs),
        seconds=max(run.seconds for run in runs),
        environment=environment,
        other_environments=other_environments,
        results=results,
        ceilings=_find_ceilings(runs, environment.hardware),
        timeline=timeline,
        coverage=_merge_coverage(runs) or UNSET,
        shard=UNSET,
        scope=scope,
    )
    return whole, plan


def _require_shards_of_one_run(runs_by_file: Mapping[str, Run]) -> list[Shard]:
    """Return each run's shard record. Raise UsageError unless the runs are different shards of one and the same run."""
    shards: list[Shard] = []
    file_by_number: dict[int, str] = {}
    facts_by_file: dict[str, dict[str, object]] = {}
    first = next(iter(runs_by_file))
    for file, run in runs_by_file.items():
        shard = run.shard
        if not isinstance(shard, Shard):
            raise UsageError(f"{file} is not a shard: it was run without --shard, or broke off before it had its cases")
        facts_by_file[file] = {
            "command": run.command,
            "number of shards": shard.count,
            "commit": run.commit,
            "merge base": run.base,
            "seed": run.seed,
            "device": run.environment.device,
            "torch": run.environment.versions.get("torch"),
            "triton": run.environment.versions.get("triton"),
            **shard.common,
        }
        for what, value in facts_by_file[file].items():
            if facts_by_file[first].get(what) != value:
                raise UsageError(f"{first} and {file} are not shards of one run: they differ in their {what}")
        if shard.number in file_by_number:
            duplicate = file_by_number[shard.number]
            raise UsageError(f"{duplicate} and {file} are both shard {shard.number} of {shard.count}")
        file_by_number[shard.number] = file
        shards.append(shard)
    return shards


def _describe_missing_cases(absent: Sequence[int], shard_count: int, missing: int, case_count: int) -> list[Gap]:
    """Return a list with a notice for the report if a run merged from parallel jobs lacks cases, else an empty one.

    `absent` has the numbers of the jobs, out of `shard_count`, that gave no results. `missing` is how many of the
    `case_count` cases are in none of the jobs that did.
    """
    if absent:
        which = f"{len(absent)} of {shard_count} shards are"
        if len(absent) == 1:
            which = f"shard {absent[0]} of {shard_count} is"
        return [Gap(f"{which} missing, with {missing} of {case_count} cases", Reason.NO_RESULT)]
    if missing > 0:
        return [Gap(f"no shard has {missing} of the cases", Reason.NO_RESULT)]
    return []


def _keep_worst_results(runs: Sequence[Run], plan: Plan) -> list[Result]:
    """Merge the results of `runs`, the parts of one split run, into a list with the worst result for each id.

    An id can recur since every part reports what concerns the whole run, such as a loosened tolerance. `plan`, the
    record of what the run must judge, helps decide which result is worse.
    """
    results_by_id = defaultdict(list)
    for run in runs:
        for result in run.results:
            results_by_id[result.id].append(result)
    pick_worse = functools.partial(pick_worse_result, plan=plan)
    return [functools.reduce(pick_worse, results) for results in results_by_id.values()]


def _find_ceilings(runs: Sequence[Run], hardware: str) -> Ceilings | None:
    """Return the peak memory bandwidth and compute of `hardware` from the first of `runs` that has them, or None."""
    for run in runs:
        if run.ceilings and run.environment.hardware == hardware:
            return run.ceilings
    return None


def _merge_coverage(runs: Sequence[Run]) -> dict[str, list[Line]]:
    """Return the runs' joint coverage by file, in which whatever any run reached counts as reached."""
    merged: defaultdict[str, dict[int, Line]] = defaultdict(dict)
    for run in runs:
        for file, lines in (run.coverage or {}).items():
            for line in lines:
                earlier = merged[file].get(line.number, line)
                reached = {*line.reached, *earlier.reached}
                missed = {*line.missed, *earlier.missed} - reached
                merged[file][line.number] = replace(line, reached=sorted(reached), missed=sorted(missed))
    return {file: [by_number[number] for number in sorted(by_number)] for file, by_number in sorted(merged.items())}
