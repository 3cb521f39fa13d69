"""Files that a later kernelgate stored still open."""

import json

from support.commands import run_kernelgate
from support.fake_device import FakeDeviceProject


def test_stored_files_open_with_a_metric_a_check_and_a_reason_from_a_later_kernelgate(tmp_path):
    project = FakeDeviceProject(tmp_path / "p")
    project.kernelgate("perf", "--accept")
    [baseline] = project.root.glob("ci/baselines/*")
    baseline.write_text(baseline.read_text().replace('"metrics":{', '"metrics":{"joules":7,'))
    finished = project.kernelgate("perf")
    [result] = finished.run["results"]
    assert result["verdict"] == "unchanged"
    result["measurement"]["metrics"]["joules"] = result["measurement"]["metrics"]["device_us"]
    result["comparisons"].append(result["comparisons"][0] | {"metric": "joules"})
    result |= {"reason": "unheard_of", "findings": [{"check": "unheard-of", "verdict": "passed"}]}
    (store := tmp_path / "store").mkdir()
    (later := store / "later.json").write_text(json.dumps(finished.run))
    for command in (
        ["compare", later, later, "--out", tmp_path / "out"],
        ["export", later],
        ["dashboard", "--store", store],
    ):
        assert (done := run_kernelgate(*command)).returncode == 0, done
