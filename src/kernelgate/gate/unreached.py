"""Names the changed functions that a gate without a GPU never runs, such as a kernel for one architecture."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from ..records.case import Case
from ..records.requests import Trace
from ..report.wording import counted
from ..run.target import Target
from ..run.timing import points
from . import edits
from .checkout import Base
from .survey import Survey

_MOST_NAMED = 8


def note_unreached(target: Target, base: Base, survey: Survey, cases: Sequence[Case]) -> None:
    """Call it before the cases are checked: a function behind a cache runs only once in a process."""
    if target.pool.kind.needs_gpu:  # only the interpreter shows which of a kernel's helpers run
        return
    cases = [case for case in cases if case.operator.name in survey.footprints]
    cases = [it for it in cases if it.kind == "correctness"] + points(it for it in cases if it.kind == "perf")
    changed = {
        op: set(_changed_among(base, survey.footprints[op].kernel.functions))
        for op in {case.operator.name for case in cases}
    }
    unreached = set().union(*changed.values())
    # One case of each operator usually reaches them all.
    first = list({case.operator.name: case for case in reversed(cases)}.values())
    for batch in (first, [case for case in cases if case not in first]):
        batch = [case for case in batch if changed[case.operator.name] & unreached]
        for reply in target.each("tracing", lambda slot, it: slot.run(Trace(it, target.seed)), batch, target.hint):
            if used := reply.answer:
                for ran in (used.kernel.ran, used.kernel.on_import, used.inputs.ran):
                    unreached.difference_update(_changed_among(base, ran))
            else:  # its own result will say what went wrong
                unreached -= changed[reply.result.op]
    if names := sorted(unreached):
        listed = ", ".join(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)
        target.notes.caveats.append(f"{counted(len(names), 'changed function')} not reached on {target.device}")
        target.notes.remarks.append(f"Changed, and not reached by the call of any case on {target.device}: {listed}.")


def _changed_among(base: Base, functions: Mapping[str, Collection[int]]) -> Iterator[str]:
    """Name those of some functions, given by their first lines, that the change edits."""
    for path in functions.keys() & base.edits.keys():
        lines = base.edits[path].lines.intersection(functions[path])
        source = edits.read((base.work_tree / path).read_bytes()) if lines else None
        for name, parts in source.functions.items() if source else ():
            if any(part.lines & lines for part in parts):
                yield f"{path}:{name.removeprefix('.')}"
