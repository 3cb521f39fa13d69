"""A task as a pytest item, which is what makes --pdb work."""

import pytest
from _pytest.runner import runtestprotocol

from ..records.task import Reply, Task
from .bench import Bench, Outcome


def run_as_item(session: pytest.Session, bench: Bench, task: Task) -> Reply:
    replies: list[Reply] = []

    def test_case() -> None:
        outcome = bench.carry_out(task)
        replies.append(outcome.reply)
        if task.peer is None and task.action != "launches" and outcome.reply.trouble != "no gradients":
            raise_for(outcome)

    item = pytest.Function.from_parent(session, name=task.case.id, callobj=test_case)
    runtestprotocol(item, log=False)
    bench.tidy()
    return replies[0]


def raise_for(outcome: Outcome) -> None:
    """End a pytest test as the outcome says."""
    result = outcome.reply.result
    if result.verdict == "skipped":
        pytest.skip(result.message)
    if outcome.exception is not None:
        raise outcome.exception
    if result.verdict in ("failed", "error"):
        # In the debugger: trial.inputs, trial.actual, trial.answer.truth, and trial.run() to call the kernel again.
        trial = outcome.trial  # noqa: F841
        raise AssertionError(result.message)
