"""A resumed run ends as it would have without the interruption."""

from support.fake_device import DOUBLE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST


def test_what_was_not_measured_before_the_interruption_stays_a_gap(tmp_path):
    stop, out = tmp_path / "stop", tmp_path / "out"
    has_a_result = f"len(open({str(out / 'journal.jsonl')!r}).readlines()) > 1"
    first_case_has_a_gap = f"meter.gaps = [] if {has_a_result} else [('no syncs', 'unmeasured')]"
    second_case_stops = f"if os.path.exists({str(stop)!r}) and {has_a_result}: raise KeyboardInterrupt"
    source = kernel_source(cost=f"cost(); {first_case_has_a_gap}\n    {second_case_stops}", before="import os")
    manifest = operator_entry(perf="grid.n = [1, 2]\nmodes = 'forward'")
    project = FakeDeviceProject(tmp_path / "project", {DOUBLE: source, MANIFEST: manifest})
    stop.touch()
    assert project.kernelgate("perf", out=out).code == 130
    stop.unlink()
    project.kernelgate("perf", "--resume", out=out).assert_outcome(3, gap="unmeasured")
