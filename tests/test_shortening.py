"""Cutting text to a length."""

import re

from hypothesis import given
from hypothesis import strategies as st

from kernelgate.shortening import keep_end, shorten


@given(st.integers(8, 120))
def test_text_is_cut_with_a_mark_and_never_inside_a_number(limit):
    text = "worst at [0,1513]: got -5.95577478, a_long_name_without_any_space/rows:524288/eps:1e-05, limit 2.32e-05"
    number = r"\d[\d.]*(?:e-\d+)?"
    for cut in (shorten(text, limit), keep_end(text, limit)):
        assert len(cut) <= limit
        assert cut == text or "…" in cut
        assert set(re.findall(number, cut)) <= set(re.findall(number, text))
