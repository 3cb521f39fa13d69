"""Properties of the comparison of safe sizes."""

from hypothesis import given
from hypothesis import strategies as st

from kernelgate.judging.safe_sizes import find_lowered_sizes
from kernelgate.records.safe_sizes import GrowthEnd, SafeSize


@st.composite
def safe_sizes(draw):
    sizes = []
    for dimension in draw(st.lists(st.sampled_from(["rows", "cols", "rows and cols"]), min_size=1, unique=True)):
        end = draw(st.sampled_from(GrowthEnd))
        exponent = 36 if end is GrowthEnd.LARGEST_SIZE else draw(st.integers(10, 35))
        sizes.append(SafeSize(dimension, 2**exponent, 0 if exponent == 36 else 2 ** (exponent + 1), end))
    return sizes


@given(safe_sizes())
def test_sizes_that_stay_the_same_are_not_lowered(sizes):
    assert not find_lowered_sizes(sizes, sizes, None)


@given(safe_sizes(), safe_sizes())
def test_a_fault_where_the_base_is_safe_is_lowered_whatever_the_other_dimensions_do(head, base):
    safe_at_base = {size.dimension: size.elements for size in base}
    expected = [size for size in head if size.is_fault and size.next_elements <= safe_at_base.get(size.dimension, 0)]
    lowered = find_lowered_sizes(head, base, None)
    assert set(expected) <= set(lowered)
    assert all(size.is_fault for size in lowered)


@given(safe_sizes(), safe_sizes(), st.integers(1, 2**36))
def test_only_sizes_below_the_promise_count(head, base, ceiling):
    below = [size for size in find_lowered_sizes(head, base, None) if size.elements < ceiling]
    assert find_lowered_sizes(head, base, ceiling) == below
