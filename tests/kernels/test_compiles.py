import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import environment
from support.paths import REPOSITORY

from kernelgate.backends import device_kinds
from kernelgate.manifest import project

KERNELS = """_softmax_forward _softmax_backward _sparsemax_forward _sparsemax_backward _row_statistics _convolve
_convolve_transposed _normalization_backward _partial_gradients hstu_forward hstu_backward_q hstu_backward_kv prefill"""


def compiled(ids, *first_on_the_path, **variables):
    variables = environment(**variables)
    variables["PYTHONPATH"] = ":".join(map(str, [*first_on_the_path, variables["PYTHONPATH"], REPOSITORY]))
    script = Path(__file__).with_name("compile_for_h100.py")
    done = subprocess.run([sys.executable, script, *ids], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.thorough
def test_every_operator_compiles_for_an_h100():
    cases = project.load(*project.locate(REPOSITORY), device_kinds()).cases
    first = {}
    for case in cases:
        if case.kind == "correctness" and not case.operator.kernel.setup and not case.requires:
            first.setdefault((case.operator.name, case.params["dtype"]), case.id)
    assert compiled(first.values()) >= set(KERNELS.split())


@pytest.mark.parametrize("version", ["installed", "3.6.0", "3.9.0"])
def test_the_hopper_kernels_compile_with_their_products_overlapped(version):
    folders = [] if version == "installed" else [REPOSITORY / f".tools/triton-{version}"]
    if not all(folder.is_dir() for folder in folders):
        pytest.skip(".ci/run installs it")
    cases = project.load(*project.locate(REPOSITORY), device_kinds()).cases
    ids = [it.id for it in cases if (it.operator.name, it.params.get("batch")) in (("hstu", 40), ("prefill", 12))]
    assert len([name for name in compiled(ids, *folders, USE_GLUON="1") if name.endswith("_on_hopper")]) == 4
