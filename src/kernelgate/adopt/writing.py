"""Puts the chosen calls into the manifest, as far as it lacks them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..manifest.appending import Appendix
from ..manifest.project import Project
from ..records.borrowed import SeenCall
from ..records.case import OWN_TESTS, Case, Device, Kind
from .choosing import Choice


def write(project: Project, choices: Sequence[Choice], device: Device) -> tuple[int, int]:
    """Write what is new, and count its operators and its cases."""
    appendix, names = Appendix(project), {OWN_TESTS, *(case.operator.name for case in project.cases)}
    operators, cases, folders = 0, 0, []
    for choice in choices:
        known = [
            it
            for it in project.cases
            if choice.entry and it.operator.name == choice.entry.name and device in it.devices
        ]
        new: dict[Kind, list[SeenCall]] = {
            "correctness": _new_to_check(choice, known),
            "perf": _new_to_time(choice, known),
        }
        if not (calls := new["correctness"] + new["perf"]):
            continue
        names.add(name := choice.entry.name if choice.entry else _name_for(choice.kernel, names))
        if not choice.entry:
            mutates, destroys = choice.written()
            keys = {"kernel": choice.kernel, "reference": choice.reference, "mutates": mutates, "destroys": destroys}
            appendix.add_operator(name, keys, "" if choice.reference else "no reference was found")
        tables = defaultdict(list)
        for kind, call in ((kind, call) for kind, each in new.items() for call in each):
            modes = ("forward", "backward") if call.is_differentiated else ("forward",)
            tables[kind, call.uses_tf32, modes if kind == "perf" else ()].append(call.params)
        for (kind, tf32, passes), rows in tables.items():
            appendix.add_table(name, kind, rows, {"modes": list(passes), "tf32": tf32, "devices": [device]})
        operators, cases = operators + (not choice.entry), cases + len(calls)
        folders += [folder for call in calls for folder in call.folders]
    if cases:
        appendix.add_folders(folders)
        appendix.save()
    return operators, cases


def _new_to_check(choice: Choice, known: Sequence[Case]) -> list[SeenCall]:
    listed = [case.params for case in known if case.kind == "correctness"]
    if listed and not any("test" in call.params for call in choice.checked):
        return []
    covered = set().union(*(choice.features(call) for call in choice.calls if call.params in listed))
    return [call for call in choice.checked if not choice.features(call) <= covered]


def _new_to_time(choice: Choice, known: Sequence[Case]) -> list[SeenCall]:
    listed = [case.params for case in known if case.kind == "perf"]
    largest = max((it.input_bytes for it in choice.calls if it.params in listed and "test" in it.params), default=-1)
    return [
        it for it in choice.timed if it.params not in listed and ("program" in it.params or it.input_bytes > largest)
    ]


def _name_for(kernel: str, taken: Collection[str]) -> str:
    module, _, attribute = kernel.partition(":")
    attribute = re.sub(r"^torch\.ops\.\w+\.|\.(apply|default)$", "", attribute)
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])(?!G?LU)|(?<=[A-Z])(?=[A-Z][a-z])|\.", "_", attribute)
    name = words.lower().strip("_")
    longer = (f"{part}_{name}" for part in reversed(module.split(".")) if part not in name)
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], longer, numbered) if each not in taken)
