"""The order in which cases are handed to workers."""

from hypothesis import given
from hypothesis import strategies as st

from kernelgate.execution.schedule import SchedulingHint, WorkQueue


def test_the_longest_go_first_and_a_group_stays_on_its_node_until_another_would_idle():
    hints = [
        SchedulingHint("a", 1),
        SchedulingHint("b", 9),
        SchedulingHint("a", 5),
        SchedulingHint("b", 7),
        SchedulingHint("b", 6),
        SchedulingHint("c", None),
    ]
    schedule = WorkQueue(hints, slots=2, homes={})
    assert [schedule.take(node) for node in "xyxxxyy"] == [5, 1, 2, 0, 3, 4, None]


def test_of_cases_that_never_ran_those_with_the_most_new_parameters_go_first():
    traits = [("a", "xy"), ("a", "xz"), ("a", "zy"), ("b", "z"), ("a", "uvw")]
    schedule = WorkQueue(
        [SchedulingHint("a", 99), *(SchedulingHint(group, None, frozenset(it)) for group, it in traits)], 6, homes={}
    )
    assert [schedule.take("x") for _ in range(6)] == [5, 1, 2, 4, 3, 0]


def test_cases_with_nothing_new_run_between_those_that_compile_and_fill_the_last_round():
    schedule = WorkQueue([SchedulingHint("a", None, frozenset(it)) for it in "uvwxyz" + "u" * 6], 2, homes={})
    assert "".join("cr"[schedule.take("x") >= 6] for _ in range(12)) == "cc" + "cr" * 4 + "rr"


def test_a_case_that_is_expected_to_be_slow_goes_first_until_its_time_is_known():
    hints = [SchedulingHint("a", None, frozenset("x")), SchedulingHint("a", 1, is_slow=True), SchedulingHint("a", 2)]
    schedule = WorkQueue([*hints, SchedulingHint("a", is_slow=True)], 2, homes={})
    assert [schedule.take("x") for _ in range(4)] == [3, 0, 2, 1]


@given(
    st.lists(
        st.builds(SchedulingHint, st.sampled_from("abc"), st.none() | st.floats(0, 9), st.frozensets(st.booleans()))
    ),
    st.dictionaries(st.sampled_from("abc"), st.sampled_from("xyz")),
    st.randoms(),
)
def test_a_schedule_hands_out_every_item_once(hints, homes, rng):
    schedule = WorkQueue(hints, rng.randint(1, 5), homes)
    assert sorted(iter(lambda: schedule.take(rng.choice("xy")), None)) == list(range(len(hints)))
