"""Runs the items of a work queue with a thread for each worker slot, while leases come and go."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from ..errors import InfrastructureError, LeaseLost, WorkerKilled
from .process.supervisor import DeviceLease
from .schedule import WorkQueue

Answer = TypeVar("Answer")

_MAX_ATTEMPTS = 4
_POLL_SECONDS = 0.2
# A slot whose last item took less than this may get a prefetching thread.
_QUICK_SECONDS = 0.1


class SlotAddress(NamedTuple):
    """A worker slot, by its lease and its number there."""

    lease: DeviceLease
    number: int


class _SlotThread(NamedTuple):
    """Identifies one of the two threads that may send items to a slot."""

    slot: SlotAddress
    # The second thread keeps a request waiting at the slot, which hides the round trip.
    is_prefetching: bool


class _Finished(NamedTuple, Generic[Answer]):
    """The answer to an item, as opposed to an exception that the item raised."""

    answer: Answer


class Dispatcher(Generic[Answer]):
    """Runs queued items on worker slots, and is the one place where work is retried.

    An item gets up to four attempts, when its lease is lost or its worker is killed. `run_item` is given a slot, the
    item's index and whether this is its last attempt. With `may_prefetch`, a slot whose items are quick has a second
    item waiting.
    """

    def __init__(
        self,
        run_item: Callable[[SlotAddress, int, bool], Answer],
        work_queue: WorkQueue,
        *,
        list_slots: Callable[[], list[SlotAddress]],
        on_lease_lost: Callable[[DeviceLease, LeaseLost], None],
        on_worker_killed: Callable[[], None],
        on_poll: Callable[[], None],
        may_prefetch: bool,
    ) -> None:
        self._run_item = run_item
        self._work_queue = work_queue
        self._list_slots = list_slots
        self._on_lease_lost = on_lease_lost
        self._on_worker_killed = on_worker_killed
        self._on_poll = on_poll
        self._may_prefetch = may_prefetch
        self._outcomes: queue.SimpleQueue[_Finished[Answer] | BaseException] = queue.SimpleQueue()
        self._failed_attempts: Counter[int] = Counter()
        self._unanswered = len(work_queue)
        self._threads: set[_SlotThread] = set()
        self._quick_slots: set[SlotAddress] = set()

    def run(self) -> Generator[Answer, None, None]:
        """Run all items, and yield their answers as they finish. An exception from any item cancels the rest."""
        last_poll = -float("inf")
        try:
            while self._unanswered:
                if time.monotonic() - last_poll > _POLL_SECONDS:
                    self._on_poll()
                    self._start_threads()
                    last_poll = time.monotonic()
                try:
                    outcome = self._outcomes.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(outcome, BaseException):
                    raise outcome
                self._unanswered -= 1
                yield outcome.answer
        finally:
            self._work_queue.cancel()

    def add(self, index: int) -> None:
        """Queue the work item with this index while `run` is under way, ahead of the items that have not started.

        Only the thread that iterates over `run` may call this.
        """
        self._unanswered += 1
        self._work_queue.requeue(index)

    def _start_threads(self) -> None:
        """Start a thread that sends queued work to each idle worker.

        This is done repeatedly, since a worker that ran out of work is needed again when an item is requeued.
        """
        if not self._outcomes.empty() and not self._threads:  # what has arrived must not wait for a free device
            return
        if not len(self._work_queue):
            return
        for slot in self._list_slots():
            self._ensure_thread(_SlotThread(slot, is_prefetching=False))
            if self._should_prefetch(slot):
                self._ensure_thread(_SlotThread(slot, is_prefetching=True))

    def _ensure_thread(self, thread: _SlotThread) -> None:
        """Start a thread that sends queued work to the worker that `thread` names, unless it is running already."""
        if thread not in self._threads:
            self._threads.add(thread)
            # A daemon, so that Ctrl-C need not wait for a hanging kernel.
            threading.Thread(target=self._feed_slot, args=(thread,), daemon=True).start()

    def _should_prefetch(self, slot: SlotAddress) -> bool:
        """Return whether to send a worker its next work item while it still runs one, which hides the round trip.

        That pays if its last item was quick, and many are left.
        """
        return self._may_prefetch and slot in self._quick_slots and len(self._work_queue) > 2 * len(self._threads)

    def _feed_slot(self, thread: _SlotThread) -> None:
        """Run queued work items on the worker that `thread` names, until none is left or the worker's device is lost.

        A second thread, which only keeps the worker's next item waiting, also ends when that no longer pays. An
        exception is passed on to `run`.
        """
        slot = thread.slot
        try:
            while not thread.is_prefetching or self._should_prefetch(slot):
                if slot.number >= max(slot.lease.slots, 1):  # memory ran out, so the lease has fewer slots now
                    with suppress(LeaseLost):  # the slots that remain will notice
                        slot.lease.retire(slot.number)
                    return
                index = self._work_queue.take(slot.lease.node)
                if index is None or not self._attempt_item(slot, index):
                    return
        except BaseException as error:
            self._outcomes.put(error)
        finally:
            self._threads.discard(thread)

    def _attempt_item(self, slot: SlotAddress, index: int) -> bool:
        """Run the work item at `index` on a worker and queue its answer. Return False if the worker's device was lost.

        If the worker is killed or the device is lost, the item is queued for another attempt.
        """
        started = time.monotonic()
        is_last_attempt = self._failed_attempts[index] == _MAX_ATTEMPTS - 1
        try:
            self._outcomes.put(_Finished(self._run_item(slot, index, is_last_attempt)))
        except WorkerKilled:
            self._failed_attempts[index] += 1
            if self._work_queue.requeue(index):  # otherwise the run is ending, and has killed the worker itself
                self._on_worker_killed()
        except LeaseLost as why:
            self._on_lease_lost(slot.lease, why)
            self._failed_attempts[index] += 1
            if self._failed_attempts[index] == _MAX_ATTEMPTS:
                raise InfrastructureError(f"one case was under way each of {_MAX_ATTEMPTS} times that {why}") from None
            self._work_queue.requeue(index)
            return False
        if time.monotonic() - started < _QUICK_SECONDS:
            self._quick_slots.add(slot)
        else:
            self._quick_slots.discard(slot)
        return True
