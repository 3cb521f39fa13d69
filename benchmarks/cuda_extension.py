"""Gates a slowdown and a harmless edit in a package with a CUDA extension. It needs a GPU, nvcc and ninja."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .scratch import ROOT, commit, edit

BUILD = "python setup.py -q build_ext --inplace"
FILES = {
    ".gitignore": "*.so\nbuild/\n",
    "setup.py": """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

extension = CUDAExtension("twice._C", ["csrc/binding.cpp", "csrc/twice.cu"])
setup(name="twice", packages=["twice"], package_dir={"": "src"}, ext_modules=[extension],
      cmdclass={"build_ext": BuildExtension})
""",
    "csrc/binding.cpp": """
#include <pybind11/pybind11.h>
void launch(size_t x, size_t y, long n, size_t stream);
PYBIND11_MODULE(_C, module) { module.def("launch", &launch); }
""",
    "csrc/twice.cu": """
__global__ void twice_kernel(const float* x, float* y, long n) {
  long at = blockIdx.x * (long)blockDim.x + threadIdx.x;
  if (at < n) y[at] = 2 * x[at];
}
void launch(size_t x, size_t y, long n, size_t stream) {
  twice_kernel<<<(n + 255) / 256, 256, 0, (cudaStream_t)stream>>>((const float*)x, (float*)y, n);
}
""",
    "src/twice/__init__.py": """
import torch
from . import _C

def twice(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _C.launch(x.data_ptr(), y.data_ptr(), x.numel(), torch.cuda.current_stream().cuda_stream)
    return y
""",
    "suites/twice.py": """
import torch
def reference(x): return 2 * x
def inputs(n, device): return {"x": torch.randn(n, device=device)}
""",
    "suites/manifest.toml": f"""
build = "{BUILD}"
[ops.twice]
kernel = "twice:twice"
reference = "suites.twice:reference"
inputs = "suites.twice:inputs"
correctness.grid.n = 1000
perf.grid.n = 16777216
""",
}
EDITS = {
    "a slowdown": ("  if (at < n)", "  for (long t = clock64(); clock64() - t < 1000;);\n  if (at < n)"),
    "a harmless edit": ("2 * x[at]", "x[at] + x[at]"),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "twice")
        for name, text in FILES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        subprocess.run(["git", "init", "-q", "-b", "main"], cwd=root, check=True)
        commit(root)
        # The package is on the path as an editable install puts it.
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(root / "src"), os.getenv("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": f"{folder}/cache"}
        for title, (old, new) in EDITS.items():
            edit(root / "csrc/twice.cu", old, new)
            subprocess.run([sys.executable, *BUILD.split()[1:]], cwd=root, check=True, stdout=subprocess.DEVNULL)
            started, command = time.monotonic(), [sys.executable, "-m", "kernelgate", "gate", "--base", "main"]
            done = subprocess.run(command, cwd=root, env=variables, stdout=subprocess.PIPE, text=True)
            run = json.loads((root / ".kernelgate/gate/run.json").read_text())
            how = "built" if "building the base" in done.stdout else "cached"
            print(f"{title}: exit {done.returncode} in {time.monotonic() - started:.0f} s, base {how}", *run["reasons"])
            for result in run["results"]:
                print(f"  {result['id']}: {result['verdict']} {result['message']}")
            edit(root / "csrc/twice.cu", new, old)


if __name__ == "__main__":
    main()
