"""Works off a schedule with a thread for each slot, while leases come and go."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ..errors import InfrastructureError, LeaseLost, WorkerKilled
from .process.supervisor import DeviceLease
from .schedule import Schedule

Answer = TypeVar("Answer")
Place = tuple[DeviceLease, int]

_ATTEMPTS = 4
_POLL_SECONDS = 0.2
_QUICK_SECONDS = 0.1


class Dispatch(Generic[Answer]):
    """The one place where work is tried again: up to four times, when its lease is lost or its worker is killed.

    `work` is told whether it is the last attempt. With `may_queue`, a slot whose items are quick has a second one
    waiting, which hides the round trip.
    """

    def __init__(
        self,
        work: Callable[[Place, int, bool], Answer],
        schedule: Schedule,
        places: Callable[[], list[Place]],
        on_loss: Callable[[DeviceLease, LeaseLost], None],
        on_repeat: Callable[[], None],
        may_queue: bool,
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        self._work, self._schedule, self._places, self._on_loss = work, schedule, places, on_loss
        self._on_repeat, self._may_queue, self._on_poll = on_repeat, may_queue, on_poll
        self._answers: queue.SimpleQueue[tuple[Answer] | BaseException] = queue.SimpleQueue()
        self._losses: Counter[int] = Counter()
        self._serving: set[tuple[Place, bool]] = set()
        self._quick: set[Place] = set()

    def answers(self) -> Iterator[Answer]:
        left, staffed = len(self._schedule), -float("inf")
        try:
            while left:
                if time.monotonic() - staffed > _POLL_SECONDS:
                    self._on_poll()
                    self._staff()
                    staffed = time.monotonic()
                try:
                    answer = self._answers.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(answer, BaseException):
                    raise answer
                left -= 1
                yield answer[0]
        finally:
            self._schedule.clear()

    def _staff(self) -> None:
        """Start a thread for each idle slot. One that found nothing to do is needed again when work comes back."""
        if not self._answers.empty() and not self._serving:  # what has arrived must not wait for a free device
            return
        for place in self._places() if len(self._schedule) else []:
            for is_second in (False, True):
                if (place, is_second) not in self._serving and (not is_second or self._wants_second(place)):
                    self._serving.add((place, is_second))
                    # Daemons, so that Ctrl-C need not wait for a hanging kernel.
                    threading.Thread(target=self._serve, args=(place, is_second), daemon=True).start()

    def _wants_second(self, place: Place) -> bool:
        return self._may_queue and place in self._quick and len(self._schedule) > 2 * len(self._serving)

    def _serve(self, place: Place, is_second: bool) -> None:
        try:
            while not is_second or self._wants_second(place):
                if (index := self._schedule.take(place[0].node)) is None or not self._attempt(place, index):
                    return
        except BaseException as error:
            self._answers.put(error)
        finally:
            self._serving.discard((place, is_second))

    def _attempt(self, place: Place, index: int) -> bool:
        """Try one item, and say whether the lease is still there."""
        began = time.monotonic()
        try:
            self._answers.put((self._work(place, index, self._losses[index] == _ATTEMPTS - 1),))
        except WorkerKilled:
            self._losses[index] += 1
            if self._schedule.give_back(index):  # otherwise the run is ending, and has killed the worker itself
                self._on_repeat()
        except LeaseLost as why:
            self._on_loss(place[0], why)
            self._losses[index] += 1
            if self._losses[index] == _ATTEMPTS:
                raise InfrastructureError(f"one case was under way each of {_ATTEMPTS} times that {why}") from None
            self._schedule.give_back(index)
            return False
        (self._quick.add if time.monotonic() - began < _QUICK_SECONDS else self._quick.discard)(place)
        return True
