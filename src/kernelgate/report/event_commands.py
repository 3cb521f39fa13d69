"""Suggest the commands with which to look into an event of a case's history."""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..records.history import CaseHistory, History, RunPoint
from ..records.metrics import metric
from ..records.run import HOST_CLOCK
from .events import HistoryEvent

# The shell stops, and names the variable, if it is not set.
_OLD_PYTHON_FLAG = '--base-python "${OLD_PYTHON:?}"'
# Ray calls a data-centre GPU by the word after its maker's name, such as H100 in "NVIDIA H100 80GB HBM3".
_GPU_MODEL = re.compile(r"(?:NVIDIA|Tesla) ([A-Z]+\d[A-Z0-9]*)")
# --set reads these words as values of other types than strings.
_WORDS_THAT_NEED_QUOTES = ("true", "false", "True", "False", "inf", "nan")


@dataclass(frozen=True)
class Suggestion:
    """A command line for a POSIX shell, and what it is for."""

    purpose: str
    command: str


def list_gpu_models(history: History) -> set[str]:
    """Return the GPU models on which a history's own cases ran, as --gpu names them."""
    matches = (_GPU_MODEL.match(case.hardware) for case in history.cases if not case.is_imported)
    return {match[1] for match in matches if match}


def suggest_commands(
    case: CaseHistory, event: HistoryEvent, moments: Sequence[RunPoint], gpu_models: Collection[str]
) -> list[Suggestion]:
    """Return shell commands, each with its purpose, to investigate an event in a case's history, such as a slowdown.

    They bisect, compare with the earlier code, or rerun the case. An improvement gets none. Where the commit and the
    installed packages changed together, either may be the cause, and each gets a command. `moments` lists the history's
    runs, and `gpu_models` the GPU models that they used.
    """
    is_good_news = event.quantity and not event.is_lasting_increase
    if case.is_imported or case.is_removed or is_good_news:
        return []
    flags = shlex.join(_list_case_flags(case, gpu_models))
    rerun = f"kernelgate {shlex.quote(case.kind)} {flags}"
    if event.fault and event.fault.check == "sanitizer":
        return [Suggestion("Run it again", f"{rerun} --sanitize")]
    # A bisection and a gate see a larger error only once it is a failure.
    if event.kind in ("unchecked", "flaky") or event.quantity == "error":
        return [Suggestion("Run it again", rerun)]

    before, after = (moments[run] for run in event.between)
    suggestions = []
    if before.commit and after.commit and before.commit != after.commit:
        good, bad = shlex.quote(before.commit[:10]), shlex.quote(after.commit[:10])
        if _can_be_bisected(case, event) and not after.dirty:
            suggestions.append(Suggestion("Find the commit", f"kernelgate bisect --good {good} --bad {bad} {flags}"))
        else:
            purpose = "Compare the work tree with the code before it"
            suggestions.append(Suggestion(purpose, f"kernelgate gate --base {good} {flags}"))
    if event.software:
        old = [
            f"{name} {version}"
            for name, version in before.versions.items()
            if after.versions.get(name, version) != version
        ]
        purpose = f"Test the upgrade alone, with OLD_PYTHON set to a Python that has kernelgate and {', '.join(old)}"
        suggestions.append(Suggestion(purpose, f"kernelgate gate --base HEAD {_OLD_PYTHON_FLAG} {flags}"))
    return suggestions or [Suggestion("Run it again", rerun)]


def _can_be_bisected(case: CaseHistory, event: HistoryEvent) -> bool:
    """Return whether bisecting commits can find the cause of an event in a case's history.

    It can for a failure, and for a sudden rise in a metric that exceeds the metric's default regression threshold.
    """
    if event.kind != "step" or not event.quantity:
        return event.kind == "broken"
    definition = metric(event.quantity)
    rule = definition.rule
    if case.method == HOST_CLOCK:
        rule = definition.rule_on_host or rule
    return rule is not None and event.ratio > 1 + rule.paired.relative


def _list_case_flags(case: CaseHistory, gpu_models: Collection[str]) -> list[str]:
    """Return the words of the flags that select a case, and run it as it was last run."""
    invocation = case.invocation
    words = ["--case", case.id]
    for name, value in invocation.settings.items():
        is_bare_word = isinstance(value, str) and value.isidentifier() and value not in _WORDS_THAT_NEED_QUOTES
        words += ["--set", f"{name}={value if is_bare_word else _format_toml(value)}"]
    if invocation.seed:
        words += ["--seed", str(invocation.seed)]
    if invocation.manifest:
        words += ["--manifest", invocation.manifest]
    words += ["--device", invocation.device]
    model = _GPU_MODEL.match(case.hardware)
    if model and len(gpu_models) > 1:
        words += ["--gpu", model[1]]
    return words


def _format_toml(value: Any) -> str:
    """Return a parameter's value as TOML, which differs from JSON in how it writes a table."""
    if isinstance(value, dict):
        pairs = [f"{_format_toml(key)} = {_format_toml(item)}" for key, item in value.items()]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
