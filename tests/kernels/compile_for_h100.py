"""Compiles what the manifest's cases would launch on an H100, without one: `python compile_for_h100.py [ID...]`.

The interpreter accepts much that the compiler rejects. Nothing is launched, so the results are garbage.
"""

import importlib
import os
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernelgate.backends import device_kinds
from kernelgate.backends.triton.statements import compiled_statements
from kernelgate.manifest import project
from kernelgate.records.case import is_dtype_key

SHARED_BYTES = 227 * 1024


def compile_instead_of_launching():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled = run(self, *args, warmup=True, **kwargs)
        assert compiled.metadata.shared <= SHARED_BYTES, f"{compiled.name} needs {compiled.metadata.shared} bytes"
        if "hopper" in compiled.name:  # ptxas may quietly make each product wait for the last
            sass = compiled.asm["sass"]
            assert 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA"), (
                f"{compiled.name}'s products do not overlap"
            )
        assert self.fn.__code__.co_filename in {file for file, _, _ in compiled_statements(compiled)}
        print("compiled", compiled.name)

    triton.JITFunction.run = compile_only
    importlib.import_module("kernels._launch").INTERPRETED = True  # lets CPU tensors in
    importlib.import_module("kernels._packed.host").INTERPRETED = True  # picks an H100's tiles
    importlib.import_module("kernels._packed.host")._is_hopper = lambda device: "USE_GLUON" in os.environ
    importlib.import_module("kernels._packed.hopper").persistent_program_count = lambda device, jobs: 132


def main(ids):
    compile_instead_of_launching()
    cases = {case.id: case for case in project.load(*project.locate(Path(__file__).parent), device_kinds()).cases}
    for case in (cases[each] for each in ids):
        values = {key: getattr(torch, value) if is_dtype_key(key) else value for key, value in case.params.items()}
        inputs = pkgutil.resolve_name(case.operator.inputs)(**values, device=torch.device("cpu"))
        output = pkgutil.resolve_name(case.operator.kernel.path)(**inputs)
        if output.requires_grad:
            output.backward(torch.empty_like(output))


if __name__ == "__main__":
    main(sys.argv[1:])
