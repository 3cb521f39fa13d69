"""Splits a run's cases into shares that need no word from one another, and joins the shares' runs."""

import hashlib
import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from ..compare.verdict import conclude, weigh
from ..errors import UsageError
from ..records.case import Case
from ..records.coverage import Line
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from ..records.run import Run, RunVerdict, Shard
from .options import Options


def share_of(options: Options, cases: Sequence[Case], durations: Mapping[str, float], code: Mapping[str, str]) -> Shard:
    """Deal the cases out, the longest first, each to the share with the least so far. `code` has the files' digests."""
    assert options.shard
    number, count = options.shard
    usual = statistics.median([durations[case.id] for case in cases if case.id in durations] or [1.0])
    # The modes of a perf case share their compiled code.
    together: defaultdict[str, list[str]] = defaultdict(list)
    for case in cases:
        together[case.id.rpartition("/")[0] if case.mode else case.id].append(case.id)
    seconds = {name: sum(durations.get(each, usual) for each in ids) for name, ids in together.items()}
    loads, own = [(0.0, each) for each in range(1, count + 1)], set()
    for name in sorted(seconds, key=lambda name: -seconds[name]):
        load, least = loads[0]
        heapq.heapreplace(loads, (load + seconds[name], least))
        own.update(together[name] if least == number else [])
    common = {
        "code": sorted((name, digest) for name, digest in code.items() if name.endswith((".py", ".toml"))),
        "cases": [case.id for case in cases],
        "flags": [options.checks, options.sanitize, options.strict, options.run_all, options.require_baseline],
    }
    digests = {name: hashlib.sha256(repr(value).encode()).hexdigest()[:16] for name, value in common.items()}
    places = {case.id: place for place, case in enumerate(cases) if case.id in own}
    return Shard(number, count, digests, len(cases), places, requires_baseline=options.require_baseline)


def merged(runs: Mapping[str, Run]) -> Run:
    """Join shares, each by the name of its file, into the run that one job would have made."""
    shards = _require_shares(runs)
    parts, count = list(runs.values()), shards[0].count
    places = {case_id: place for shard in shards for case_id, place in shard.places.items()}
    results = sorted(_gravest(it for run in parts for it in run.results), key=lambda it: places.get(it.id, len(places)))

    def reasons(verdict: RunVerdict) -> list[str]:
        return list(dict.fromkeys(reason for shard in shards for reason in shard.reasons.get(verdict, [])))

    doubts = reasons("undecided")
    if absent := sorted(set(range(1, count + 1)) - {shard.number for shard in shards}):
        which = f"share {absent[0]} of {count} is" if len(absent) == 1 else f"{len(absent)} of {count} shares are"
        doubts.append(f"{which} missing, with {shards[0].total - len(places)} of {shards[0].total} cases")
    elif lacking := shards[0].total - len(places):
        doubts.append(
            f"no share has {lacking} of the cases, as they were split by different durations; use one --store"
        )
    concluded = conclude(results, ["new", "missing"] if shards[0].requires_baseline else [])
    verdict, all_reasons = weigh(concluded, reasons("fail"), doubts, reasons("pass"))
    is_cut_short = len(places) < shards[0].total or any(run.scope and run.scope.is_cut_short for run in parts)
    first, *others = {run.environment.hardware: run.environment for run in parts}.values()
    return replace(
        parts[0],
        verdict=verdict,
        reasons=all_reasons,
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
            **shard.common,
        }
        first = next(iter(facts))
        if differing := [what for what, value in facts[name].items() if facts[first].get(what) != value]:
            raise UsageError(f"{first} and {name} are not shares of one run: they differ in their {differing[0]}")
        if shard.number in shards:
            raise UsageError(f"{shards[shard.number][0]} and {name} are both share {shard.number} of {shard.count}")
        shards[shard.number] = name, shard
    return [shard for _, shard in shards.values()]


def _gravest(results: Iterable[Result]) -> Iterable[Result]:
    """Keep one result for each id. Every share reports what concerns the whole run, such as a weakening."""

    def gravity(result: Result) -> tuple[bool, ...]:
        return result.verdict in BLOCKING, result.verdict in INCONCLUSIVE, result.reason != Reason.NO_RESULT

    return {result.id: result for result in sorted(results, key=gravity)}.values()


def _joined_coverage(runs: Sequence[Run]) -> dict[str, list[Line]]:
    lines: defaultdict[str, dict[int, Line]] = defaultdict(dict)
    for file, line in ((file, line) for run in runs for file, own in (run.coverage or {}).items() for line in own):
        other = lines[file].get(line.number, line)
        reached = {*line.reached, *other.reached}
        lines[file][line.number] = replace(
            line, reached=sorted(reached), missed=sorted({*line.missed, *other.missed} - reached)
        )
    return {file: [own[number] for number in sorted(own)] for file, own in sorted(lines.items())}
