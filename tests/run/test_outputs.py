"""A run replaces only its own files in its output folder."""

import pytest
from support.fake_device import FakeDeviceProject

from kernelgate.errors import UsageError
from kernelgate.run.outputs import require_safe_to_overwrite


def test_out_replaces_only_its_own_files(tmp_path):
    project, out = FakeDeviceProject(tmp_path / "p"), tmp_path / "docs"
    assert [project.kernelgate("perf", out=out).code for _ in range(2)] == [0, 0]
    names = [path.name for path in out.iterdir()]
    assert len(names) == 5
    project.kernelgate("perf", "-k", "nothing", out=out).assert_outcome(2, error="nothing")
    assert (out / "run.json").exists()
    (out / "benchmark.json").write_text("{}")
    project.kernelgate("correctness", out=out).assert_outcome(0)
    project.kernelgate("perf", out=out).assert_outcome(2, error="benchmark.json")
    assert (out / "benchmark.json").read_text() == "{}"
    for name in names:
        (out / name).write_text("mine")
        with pytest.raises(UsageError, match=name):
            require_safe_to_overwrite(out, [name])
