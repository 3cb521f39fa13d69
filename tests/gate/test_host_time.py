"""Gates of changes that leave the device's work alone: what is called identical, and what host time blocks."""

import re

import msgspec
import pytest
from msgspec.structs import replace
from support.browsing import opened
from support.fake_device import DOUBLE, FakeDeviceProject, accept_entry, kernel_source, operator_entry
from support.projects import MANIFEST
from support.stories import Story, check_story

from kernelgate.records.run import Ceilings, Run
from kernelgate.report.sweeps import roofline_data


def on_the_host(microseconds, body="x + x", device_us=100, not_torchs="frozenset()", bytes=0):
    cost = f"cost({device_us}, {bytes}, host_us={microseconds})"
    return {DOUBLE: kernel_source(body, cost=cost, before=f"meter.not_torchs = {not_torchs}")}


def with_a_table(table):
    before = f"meter.not_torchs = frozenset()\nTABLE = {table}"
    return {DOUBLE: kernel_source("x * 2 + x[TABLE[: len(x)] % len(x)] * 0", cost="cost(host_us=30)", before=before)}


HOST = {
    "5 µs more on a call of 30 µs": Story(1, on_the_host(35), on_the_host(30), "host time", regressed="host_us"),
    "2 µs more on a call of 10 µs": Story(0, on_the_host(12), on_the_host(10), reason="identical"),
    "more that is near the threshold": Story(0, on_the_host(111), on_the_host(100)),
    "5 µs more on a call of 100 µs": Story(0, on_the_host(105), on_the_host(100), reason="identical"),
    "host time is accepted as wall time": Story(
        0,
        on_the_host(35) | {MANIFEST: operator_entry() + accept_entry("up_to.wall_time = 0.2")},
        on_the_host(30),
        "Meant",
    ),
    "an identical call that takes more memory": Story(
        1, on_the_host(30, bytes=1 << 20), on_the_host(30), "peak memory", regressed="peak_bytes"
    ),
    "what seems identical is slower all the same": Story(
        1, on_the_host(30, device_us=110), on_the_host(30), regressed="device_us"
    ),
}


@pytest.mark.parametrize("name", HOST)
def test_the_gate_on(tmp_path, name):
    check_story(tmp_path, HOST[name])


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (on_the_host(30, "x * 2"), on_the_host(30, "x + x")),
        (on_the_host(30, "x * 2"), on_the_host(30, "x.view(10, -1).mul(2).view(-1)")),
        (on_the_host(30, not_torchs="{'cutlass'}"), on_the_host(31, not_torchs="{'cutlass'}")),
        (with_a_table("torch.zeros(1000).long()"), with_a_table("torch.arange(1000)")),
    ],
    ids=["another operation", "another shape", "a kernel whose code is unseen", "another cached table"],
)
def test_a_case_is_not_called_identical_with(tmp_path, base, change):
    project = FakeDeviceProject(tmp_path / "project", base)
    project.commit()
    project.change(change)
    [result] = project.gate().results("double", "perf")
    assert (result["verdict"], result.get("reason")) == ("unchanged", None)
    assert result["comparisons"][0]["interval"]


def test_an_identical_case_is_reported_without_a_device_time(tmp_path):
    project = FakeDeviceProject(tmp_path / "project", on_the_host(30))
    project.commit()
    project.change(on_the_host(31))
    finished = project.gate("-v")
    result = finished.result("double", "perf")
    assert [it["metric"] for it in result["comparisons"]] == ["host_us", "peak_bytes", "syncs"]
    assert "device_us" not in result["measurement"]["metrics"]
    assert (
        "identical on the device, so only the host was compared (1 case)" in (finished.out / "summary.md").read_text()
    )
    assert re.search(r"forward +31(\.0)? µs", finished.stdout), finished.stdout
    with opened(finished.out / "report.html") as page:
        assert page.locator("#figures th.number").all_inner_texts() == ["host time", "peak memory"]
        assert page.locator("#figures td[data-label='host time']").inner_text().startswith("31")
        assert page.locator("#sweeps").count() == 0  # one point makes no chart


def test_host_time_is_never_drawn_on_the_roofline(tmp_path):
    project = FakeDeviceProject(tmp_path / "project", on_the_host(30))
    project.commit()
    run = msgspec.convert(project.gate().run, Run)
    [timed] = [it for it in run.results if it.measurement]
    timed = replace(timed, measurement=replace(timed.measurement, flops=10**6, bytes_moved=10**6))
    assert roofline_data(replace(run, results=[timed, timed], ceilings=Ceilings(1e12, {"float16": 1e14}))) is None
    timed.measurement.metrics["device_us"] = timed.measurement.time
    assert roofline_data(replace(run, results=[timed, timed], ceilings=Ceilings(1e12, {"float16": 1e14})))["points"]
