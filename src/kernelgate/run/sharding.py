"""Splits a run's cases into shares that need no word from one another, and joins the shares' runs."""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from ..errors import UsageError
from ..judging.case import worse
from ..judging.plan import joined
from ..judging.run import judge_run
from ..records.case import Case
from ..records.coverage import Line
from ..records.plan import Plan
from ..records.result import Gap, Reason, Result
from ..records.run import Run, Shard
from .options import Options
from .timing import point_of


def share_of(options: Options, cases: Sequence[Case], code: Mapping[str, str], plan: Plan) -> Shard:
    """Deal the cases out in turn. `code` has the files' digests.

    Neighbours in the manifest take about as long as one another, so the shares do too. Measured durations would
    balance them better, but may change between the start of one share and the next.
    """
    assert options.shard
    number, count = options.shard
    # The modes of a perf case share their compiled code.
    groups = {case.id: point_of(case) if case.mode else case.id for case in cases}
    shares = dict(zip(dict.fromkeys(groups.values()), itertools.cycle(range(1, count + 1))))
    common = {
        "code": sorted(code.items()),
        "cases": [case.id for case in cases],
        "flags": [
            *(options.checks, options.sanitize, options.strict, options.run_all, options.require_baseline),
            *(options.partial, options.target, bool(options.base_python)),
        ],
    }
    digests = {name: hashlib.sha256(repr(value).encode()).hexdigest()[:16] for name, value in common.items()}
    places = {case.id: place for place, case in enumerate(cases) if shares[groups[case.id]] == number}
    return Shard(number, count, digests, len(cases), places, plan)


def merged(runs: Mapping[str, Run]) -> tuple[Run, Plan]:
    """Join shares, each by the name of its file, into the run that one job would have made, with what that owed."""
    shards = _require_shares(runs)
    parts, count, total = list(runs.values()), shards[0].count, shards[0].total
    places = {case_id: place for shard in shards for case_id, place in shard.places.items()}
    results = sorted(_worst(it for run in parts for it in run.results), key=lambda it: places.get(it.id, len(places)))

    gaps = [gap for run in parts for gap in run.gaps]
    if absent := sorted(set(range(1, count + 1)) - {shard.number for shard in shards}):
        which = f"share {absent[0]} of {count} is" if len(absent) == 1 else f"{len(absent)} of {count} shares are"
        gaps.append(Gap(f"{which} missing, with {total - len(places)} of {total} cases", Reason.NO_RESULT))
    elif len(places) < total:
        gaps.append(Gap(f"no share has {total - len(places)} of the cases", Reason.NO_RESULT))
    plan = joined([shard.plan for shard in shards])
    judgement = judge_run(plan, results, gaps, is_whole=not absent)
    is_cut_short = len(places) < total or any(run.scope and run.scope.is_cut_short for run in parts)
    first, *others = {run.environment.hardware: run.environment for run in parts}.values()
    whole = replace(
        parts[0],
        verdict=judgement.verdict,
        reasons=judgement.reasons,
        gaps=judgement.gaps,
        notes=list(dict.fromkeys(note for run in parts for note in run.notes)),
        review=list(dict.fromkeys(line for run in parts for line in run.review)),
        dirty=any(run.dirty for run in parts),
        started=min(run.started for run in parts),
        seconds=max(run.seconds for run in parts),
        environment=first,
        other_environments=others,
        results=results,
        ceilings=next((it.ceilings for it in parts if it.ceilings and it.environment.hardware == first.hardware), None),
        timeline=[
            replace(span, worker=f"share {shard.number}, {span.worker}")
            for run, shard in zip(parts, shards, strict=True)
            for span in run.timeline
        ],
        coverage=_joined_coverage(parts) or UNSET,
        shard=UNSET,
        scope=parts[0].scope and replace(parts[0].scope, is_cut_short=is_cut_short),
    )
    return whole, plan


def _require_shares(runs: Mapping[str, Run]) -> list[Shard]:
    shards: dict[int, tuple[str, Shard]] = {}
    facts: dict[str, dict[str, object]] = {}
    for name, run in runs.items():
        if not isinstance(shard := run.shard, Shard):
            raise UsageError(f"{name} is not a share: it was run without --shard, or broke off before it had its cases")
        facts[name] = {
            "command": run.command,
            "number of shares": shard.count,
            "commit": run.commit,
            "merge base": run.base,
            "seed": run.seed,
            "device": run.environment.device,
            **{name: run.environment.versions.get(name) for name in ("torch", "triton")},
            **shard.common,
        }
        first = next(iter(facts))
        if differing := [what for what, value in facts[name].items() if facts[first].get(what) != value]:
            raise UsageError(f"{first} and {name} are not shares of one run: they differ in their {differing[0]}")
        if shard.number in shards:
            raise UsageError(f"{shards[shard.number][0]} and {name} are both share {shard.number} of {shard.count}")
        shards[shard.number] = name, shard
    return [shard for _, shard in shards.values()]


def _worst(results: Iterable[Result]) -> list[Result]:
    """Keep one result for each id. Every share reports what concerns the whole run, such as a weakening."""
    by_id = defaultdict(list)
    for result in results:
        by_id[result.id].append(result)
    return [functools.reduce(worse, same_case) for same_case in by_id.values()]


def _joined_coverage(runs: Sequence[Run]) -> dict[str, list[Line]]:
    lines: defaultdict[str, dict[int, Line]] = defaultdict(dict)
    for file, line in ((file, line) for run in runs for file, own in (run.coverage or {}).items() for line in own):
        other = lines[file].get(line.number, line)
        reached = {*line.reached, *other.reached}
        lines[file][line.number] = replace(
            line, reached=sorted(reached), missed=sorted({*line.missed, *other.missed} - reached)
        )
    return {file: [own[number] for number in sorted(own)] for file, own in sorted(lines.items())}
