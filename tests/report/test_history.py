"""Steps, drift and flakiness; the site in a browser; and `kernelgate history`."""

import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.browsing import opened
from support.commands import run_kernelgate

from benchmarks import seeded_history
from benchmarks.dashboards import steps_found
from benchmarks.seeded_history import checked, commit, timed
from kernelgate.report.trends import find_trend, fit_constant_segments
from kernelgate.store.runs import write_run

NASTY = "</script><img src=x onerror=alert(1)>[bold]\x1b[2J"


def test_planted_steps_are_found_at_their_commit(tmp_path):
    planted = set(seeded_history.write(tmp_path / "history", runs=60, cases=600).items())
    assert run_kernelgate("dashboard", "--store", tmp_path / "history").returncode == 0
    found = steps_found(tmp_path / "dashboard/index.html")
    assert len(found & planted) >= 0.95 * len(planted)
    assert len({case for case, _ in found} - {case for case, _ in planted}) < 300 / 100
    assert len(found) - len({case for case, _ in found}) < 300 / 100


@pytest.mark.parametrize("seed", range(20))
def test_drift_and_spikes_are_not_steps(seed):
    rng = random.Random(seed)
    noise = [rng.gauss(100, 1) for _ in range(200)]
    sloping = find_trend([value * math.exp(0.1 * index / 200) for index, value in enumerate(noise)], "device_us")
    assert (sloping.steps, [it.ratio for it in sloping.drifts]) == ([], [pytest.approx(1.105, abs=0.015)])
    late = find_trend([value * 1.005 ** max(index - 170, 0) for index, value in enumerate(noise)], "device_us")
    [drift] = late.drifts
    assert (late.steps, drift.last, drift.first) == ([], 199, pytest.approx(170, abs=8))
    noise[rng.randrange(200)] *= 3
    assert (find_trend(noise, "device_us").steps, find_trend(noise, "device_us").drifts) == ([], [])


def test_exact_quantities_step_from_zero_and_back():
    assert [step.index for step in find_trend([0] * 5 + [4096] * 3 + [0] * 2, "peak_bytes").steps] == [5, 8]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store, rng = tmp_path_factory.mktemp("site") / "history", random.Random(0)
    for index in range(40):
        results = [
            timed("attention", size, size * (1.3 if index >= 25 else 1) * rng.gauss(1, 0.005)) for size in (64, 128)
        ]
        results += [timed("norm", 64, 10 * 1.003**index), timed(NASTY, 8, 5)]
        results += [checked("norm", 1, "failed" if index >= 35 else "passed")]
        results += [checked("norm", 2, "failed" if index % 7 == 3 else "passed")]
        run = seeded_history.run(index, results, "3.7.1" if index >= 25 else "3.6.0", NASTY if index == 25 else "")
        write_run(store / f"{index}.json", run)
    (store / "cut.json").write_bytes((store / "3.json").read_bytes()[:200])
    return store


def test_the_site_says_what_broke_since_when_and_why(store):
    built = run_kernelgate("dashboard", "--store", store)
    assert (built.returncode, "cut.json: is damaged" in built.stdout) == (0, True)
    with opened(store.parent / "dashboard/index.html") as page:
        assert "1 broken, 3 with steps, 1 drifting, 1 flaky" in page.inner_text("header")
        assert "cut.json" in page.inner_text("header")
        broken = page.locator("#events li").first.inner_text()
        assert "norm/n:1" in broken
        assert f"{commit(34)[:10]}..{commit(35)[:10]}" in broken

        page.get_by_label("Operator").select_option("attention")
        [step] = page.locator("#events li").all_inner_texts()
        for words in ("device time up to +", "triton 3.6.0 → 3.7.1", "<img src=x", "in 2 cases of attention"):
            assert words in step
        page.get_by_role("link", name="latest").focus()
        page.keyboard.press("Enter")
        page.wait_for_selector("th[aria-sort]:has-text('latest')")
        assert page.evaluate("document.activeElement.textContent") == "latest ↓"
        page.reload()
        assert page.locator("#cases tbody code").all_inner_texts() == [f"attention/n:{n}/forward" for n in (128, 64)]

        page.locator("#cases tbody a").first.click()
        page.wait_for_selector("#case svg")
        page.reload()
        page.wait_for_selector("#case svg")
        assert page.locator("#case figure").count() == 2
        page.get_by_role("link", name="All cases").click()
        page.get_by_label("Operator").select_option("")
        page.get_by_label("Search").fill("onerror n:8")
        assert page.locator("#cases tbody tr").count() == 1
        assert page.locator("img").count() == 0
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_history_plots_a_case_on_the_console(store):
    done = run_kernelgate("history", "attention/n:64", "--store", store)
    assert done.returncode == 0
    assert f"({commit(24)[:10]}..{commit(25)[:10]}; </script>" in done.stdout
    assert "\x1b" not in done.stdout
    top = next(line for line in done.stdout.splitlines() if "│" in line)
    assert (len(top.split("│")[1].lstrip()), len(top) <= 80) == (15, True)
    assert "2 cases match" in run_kernelgate("history", "attention", "--store", store).stderr
    assert "Did you mean" in run_kernelgate("history", "norm/n:3", "--store", store).stderr


def test_an_empty_store_says_what_to_do(tmp_path):
    done = run_kernelgate("dashboard", "--store", tmp_path)
    assert (done.returncode, "holds no runs" in done.stderr) == (2, True)


@given(st.lists(st.integers(-9, 9), min_size=2, max_size=9), st.integers(1, 40))
def test_no_other_way_to_cut_a_series_costs_less(values, penalty):
    def cost(edges):
        stretches = [np.array(values[start:end]) for start, end in itertools.pairwise(edges)]
        return sum(it.var() * len(it) + penalty if len(it) > 1 else math.inf for it in stretches)

    inner = range(1, len(values))
    cuts = (each for count in range(len(values)) for each in itertools.combinations(inner, count))
    least = min(cost([0, *each, len(values)]) for each in cuts)
    assert cost(fit_constant_segments(np.array(values, float), penalty)) == pytest.approx(least)
