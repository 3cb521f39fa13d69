"""A Triton that lacks the internals which kernelgate knows."""

import subprocess
import sys

from support.commands import Finished, environment
from support.projects import SampleProject, sample_entry


def test_an_unknown_triton_costs_its_features_and_stops_no_worker(tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "double"))
    program = """
import os, sys
os.environ["TRITON_INTERPRET"] = "1"
import triton.runtime.autotuner, triton.runtime.interpreter
triton.__version__ = "9.0.0"
del triton.runtime.autotuner.Autotuner.prune_configs, triton.runtime.interpreter._patch_builtin
from kernelgate.cli import main
sys.exit(main(["gate", "--base", "main", "--device", "cpu", "--workers", "0", "-v"]))
"""
    project.commit()
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    finished = Finished(done.returncode, done.stdout, done.stderr, tmp_path / ".kernelgate/gate")
    finished.assert_outcome(3, gap="unmeasured")  # counts and autotune configs went unjudged
    assert "a: 1 unchanged, 1 passed" in done.stdout
    losses = [text for text in (*finished.run["reasons"], *finished.run["notes"]) if "With Triton 9.0.0" in text]
    assert [loss in done.stdout for loss in losses] == [True] * 3
