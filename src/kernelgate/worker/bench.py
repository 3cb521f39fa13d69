"""A process's device, and the tasks carried out on it."""

import gc
import os
import sys
import time
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from ..checks.rig.trial import Trial
from ..errors import InfrastructureError
from ..harness import importing
from ..harness.blame import BadManifest, Raised, Skip, context_works
from ..harness.interpreter import fidelity
from ..harness.subject import Subject
from ..measure.ceilings import ceilings
from ..measure.conditions import conditions
from ..measure.environment import describe
from ..measure.fingerprint import fingerprint
from ..measure.workload import NoGradients
from ..records.case import Device
from ..records.result import Result, Verdict
from ..records.task import Launch, Reply, Task
from . import checking, costing, own_tests, timing

# Above this, cached GPU memory is handed back after a task, for the other processes on the card.
_CACHE_KEPT_BYTES = 1 << 30
_SLOW_COLLECTION_SECONDS = 0.02
_SHARE_KEPT = 0.25


@dataclass
class Outcome:
    """The reply, and what a debugger would want to see."""

    reply: Reply
    trial: Trial | None = None
    exception: BaseException | None = None


def available_device() -> Device:
    return "cuda" if torch.cuda.is_available() else "cpu"


class Bench:
    def __init__(self, launch: Launch) -> None:
        if launch.device == "cuda" and available_device() != "cuda":
            raise InfrastructureError(f"torch {torch.__version__} finds no CUDA device; use --device cpu to go without")
        self._device = torch.device(launch.device)
        self._sanitized = launch.sanitize
        # Kept from one turn to the next, as setting a case up takes longer than timing it.
        self._in_turns: tuple[Task, timing.TimedCase] | None = None
        if launch.device == "cpu" and launch.interpreted:
            os.environ["TRITON_INTERPRET"] = "1"
            fidelity.install()
        elif launch.device == "cuda":
            os.environ.pop("TRITON_INTERPRET", None)
            self._device = torch.device("cuda", torch.cuda.current_device())
        torch.set_num_threads(1)
        # Handing a backward pass to another thread can take longer than its kernels, and never the same time twice.
        torch.autograd.set_multithreading_enabled(False)
        # Dispatch modes import it on first use. It takes seconds, which should not count against a case's time limit.
        __import__("torch._dynamo")
        self.environment = describe(self._device, can_trace=not launch.sanitize)
        if launch.beside:
            self.environment = replace(self.environment, hardware=f"cpu beside {launch.beside}")
        importing.enter(launch.tree)
        self._strays = importing.Strays(launch.tree)
        gc.freeze()  # keeps later collections from walking all of torch

    def carry_out(self, task: Task) -> Outcome:
        started = time.perf_counter()
        fidelity.ledger.unfaithful, fidelity.ledger.default_precision_dot = None, False
        try:
            outcome = self._attempt(task)
        except Exception as error:
            outcome = self._explain(task, error)
        if reason := fidelity.ledger.unfaithful:
            outcome = self._outcome(task, "skipped", reason)
        if stray := self._strays.first():
            message = (
                f"a copy of the project imported {stray} from the work tree; add its package's folder to `pythonpath`"
            )
            outcome = self._outcome(task, "error", message, trouble="wrong tree")
        result = replace(outcome.reply.result, seconds=round(time.perf_counter() - started, 3))
        outcome.reply = replace(outcome.reply, result=result, poisoned=outcome.reply.poisoned or not context_works())
        return outcome

    def tidy(self) -> None:
        """Call it between tasks, once the last outcome is dropped."""
        if not self._in_turns:
            self._collect_garbage()

    def _collect_garbage(self) -> None:
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):  # pytest keeps these for debuggers
            vars(sys).pop(name, None)
        started = time.perf_counter()
        gc.collect()
        if time.perf_counter() - started > _SLOW_COLLECTION_SECONDS:
            gc.freeze()  # a large package was imported, and every later collection would walk it
        if self._device.type == "cuda" and context_works() and torch.cuda.memory_reserved() > _CACHE_KEPT_BYTES:
            torch.cuda.empty_cache()

    def _attempt(self, task: Task) -> Outcome:
        if self._in_turns and self._in_turns[0] == task:
            (_, timed), self._in_turns = self._in_turns, None
            return self._time(task, timed)
        if self._in_turns:
            self._in_turns = None
            self._collect_garbage()
        if task.action == "ceilings":
            return self._outcome(task, "passed", ceilings=ceilings(self._device))
        if task.action == "compile" and task.target:
            kernels, remarks = costing.compile_for(task.target, task.launches)
            return self._outcome(task, "passed", kernels=kernels, remarks=remarks)
        if task.case.test_file:  # its modules and its conftest would be in the way of the next file's
            return Outcome(
                Reply(own_tests.run_file(task.case, self.environment.hardware), self.environment, poisoned=True)
            )
        subject = Subject(task.case, self._device, task.seed, task.peer)
        if task.action in ("check", "verify"):
            task = replace(task, checks=["accuracy"]) if task.action == "verify" else task
            result, trial = checking.check(subject, self.environment.hardware, task, guarded=not self._sanitized)
            return Outcome(Reply(result, self.environment), trial)
        if task.action == "sample":
            sample, tuned = timing.sample_output(subject)
            return self._outcome(task, "passed", output_sample=sample, tuned=tuned)
        if task.action == "fingerprint":
            return self._outcome(task, "passed", fingerprint=fingerprint(subject.make_inputs()))
        if task.action == "launches":
            return self._outcome(task, "passed", kernels=timing.launches(subject))
        if task.action == "warm":
            timing.warm(subject)
            return self._outcome(task, "passed")
        return self._time(task, timing.TimedCase(subject, task.tuned))

    def _time(self, task: Task, timed: timing.TimedCase) -> Outcome:
        measurement = timed.measure(brief=task.action == "turn" or task.peer is not None)
        if task.action == "turn" and self._leaves_room():
            self._in_turns = (task, timed)
        result = Result.of(task.case, self.environment.hardware, "new", measurement=measurement)
        return Outcome(
            Reply(
                result,
                self.environment,
                conditions=conditions(self._device),
                launches=timed.launches,
                remarks=timed.remarks,
            )
        )

    def _leaves_room(self) -> bool:
        """For the other side of a gate, which runs on the same card."""
        if self._device.type != "cuda":
            return True
        return torch.cuda.memory_reserved() < _SHARE_KEPT * torch.cuda.get_device_properties(self._device).total_memory

    def _explain(self, task: Task, error: Exception) -> Outcome:
        match error:
            case Skip():
                return self._outcome(task, "skipped", str(error))
            case BadManifest():
                return self._outcome(task, "error", str(error), trouble="bad manifest")
            case Raised(error=NoGradients()):
                message = f"there is no {task.case.mode} pass to time: no output needs a gradient"
                return self._outcome(task, "error", message, trouble="no gradients")
            case Raised():
                trouble = "out of memory" if error.out_of_memory else None
                outcome = self._outcome(task, error.verdict, f"{error.during.preamble}{error}", trouble=trouble)
                outcome.exception = error.error
                if task.action == "check":
                    result = replace(outcome.reply.result, findings=[checking.finding_for(error)])
                    outcome.reply = replace(outcome.reply, result=result)
            case torch.OutOfMemoryError():
                outcome = self._outcome(
                    task, "error", f"kernelgate ran out of memory: {error}", trouble="out of memory"
                )
            case _:
                outcome = self._outcome(task, "error", f"kernelgate itself failed:\n{traceback.format_exc()}")
                outcome.exception = error
        return outcome

    def _outcome(self, task: Task, verdict: Verdict, message: str = "", **details: Any) -> Outcome:
        result = Result.of(task.case, self.environment.hardware, verdict, message)
        return Outcome(Reply(result, self.environment, **details))
