"""How a device's number of workers follows its shortages of memory."""

from hypothesis import given
from hypothesis import strategies as st

from kernelgate.execution.throttle import MemoryThrottle


class Lease:
    def __init__(self, slots):
        self.slots = slots


def test_requests_that_run_out_of_memory_together_cost_one_quarter():
    throttle, lease = MemoryThrottle(), Lease(16)
    assert [throttle.record_shortage(lease, 16) for _ in range(3)] == [True, False, False]
    assert lease.slots == 12


def test_a_slot_comes_back_after_a_whole_round_with_enough_memory():
    throttle, lease = MemoryThrottle(), Lease(4)
    throttle.record_shortage(lease, 4)
    throttle.record_success(lease)
    throttle.record_success(lease)
    throttle.record_shortage(lease, 4)  # began before the slot was taken, and breaks the round all the same
    counts = []
    for _ in range(4):
        throttle.record_success(lease)
        counts.append(lease.slots)
    assert counts == [3, 3, 4, 4]


@given(st.integers(1, 20), st.lists(st.booleans(), max_size=60))
def test_the_number_stays_between_a_quarter_and_all_and_recovers_in_full(first, shortages):
    throttle, lease = MemoryThrottle(), Lease(first)
    for is_short in shortages:
        if is_short:
            throttle.record_shortage(lease, lease.slots)
        else:
            throttle.record_success(lease)
        assert first / 4 <= lease.slots <= first
    for _ in range(sum(range(first))):
        throttle.record_success(lease)
    assert lease.slots == first
