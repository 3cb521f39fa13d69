import subprocess
import sys
from pathlib import Path

import pytest
from projects import REPOSITORY, environment

from kernelgate.backends import kinds
from kernelgate.manifest import project

KERNELS = """_softmax_forward _softmax_backward _sparsemax_forward _sparsemax_backward _row_statistics _convolve
_convolve_transposed _normalization_backward _partial_gradients hstu_forward hstu_backward_q hstu_backward_kv prefill"""


@pytest.mark.thorough
def test_every_operator_compiles_for_an_h100():
    cases = project.load(*project.locate(REPOSITORY), kinds()).cases
    first = {}
    for case in cases:
        if case.kind == "correctness" and not case.operator.kernel.setup and not case.requires:
            first.setdefault((case.operator.name, case.params["dtype"]), case.id)
    variables = environment()
    variables["PYTHONPATH"] += f":{REPOSITORY}"
    script = Path(__file__).with_name("compile_for_h100.py")
    done = subprocess.run([sys.executable, script, *first.values()], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) >= set(KERNELS.split())
