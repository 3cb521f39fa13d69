"""Regressions of a known size, planted in the bundled kernels. As a program, it fits the slowdown to each case."""

import ast
import functools
import importlib
import json
import multiprocessing
import shutil
import subprocess
import sys
from pathlib import Path

from kernelgate.backends import device_kinds
from kernelgate.backends.cuda.backend import CudaBackend
from kernelgate.harness.subject import Subject
from kernelgate.manifest import project
from kernelgate.measure.measurement import Meter
from kernelgate.measure.workload import Workload
from kernelgate.records.case import Case

from ..scratch import edit

SLOWDOWN = 1.05
_CYCLES_A_MICROSECOND = 1900
_COMPILERS = 8
_gpu = functools.cache(CudaBackend)  # opened late, as CUDA does not survive a fork


def more_memory(copy: Path) -> None:
    for name in ("softmax", "sparsemax"):
        for result in ("y", "dx"):
            spare = f"{result}.spare = {result}.new_empty({result}.numel() // 50)"
            edit(copy / f"kernels/{name}.py", f"\n    return {result}\n", f"\n    {spare}\n    return {result}\n")


def host_sync(copy: Path) -> None:
    first = "        compiled = self._compiled\n"
    edit(copy / "kernels/_prepared.py", first, f"        torch.cuda.current_stream().synchronize()\n{first}")


def slowdown(copy: Path, heaviest: dict[str, str]) -> None:
    """`heaviest` names the kernel to slow for each case. A full pass follows from its forward and backward cases."""
    shutil.copy(Path(__file__).with_name("idling.py"), copy / "kernels")
    for path in (copy / "kernels").rglob("*.py"):
        module = ast.parse(path.read_text())
        kernels = [it for it in module.body if isinstance(it, ast.FunctionDef) and it.name in heaviest.values()]
        for kernel in kernels:
            decorator = f"triton.heuristics({{'cycles': cycles_for({kernel.name!r})}})"
            kernel.decorator_list.insert(0, ast.parse(decorator, mode="eval").body)
            kernel.args.args.append(ast.arg("cycles"))
            kernel.body.insert(0, ast.parse("idle(cycles)").body[0])
        if kernels:
            path.write_text(f"import triton\nfrom kernels.idling import cycles_for, idle\n{ast.unparse(module)}\n")
    subprocess.run([sys.executable, "-m", __name__], input=json.dumps(heaviest), text=True, cwd=copy, check=True)


def _warm_workload(case: Case) -> Workload:
    subject = Subject(case, _gpu(), seed=0)
    workload = Workload(subject, subject.make_inputs())
    workload.warm_up()
    return workload


def _compile(case: Case) -> None:
    _warm_workload(case)


def _fit(heaviest: dict[str, str]) -> None:
    idling = importlib.import_module("kernels.idling")
    cases = [
        it
        for it in project.load(*project.locate(Path.cwd()), device_kinds()).cases
        if it.id in heaviest and it.mode != "full"
    ]
    with multiprocessing.get_context("fork").Pool(_COMPILERS) as pool:
        pool.map(_compile, cases[::-1], chunksize=1)
    for case in cases:
        meter = Meter(_warm_workload(case).prepare, _gpu())
        launch, sound = idling.last_launch[heaviest[case.id]], meter.measure().time.typical
        # From above: a short wait hides behind the other programs, while a long one adds its own length.
        idling.cycles[launch] = int(sound * _CYCLES_A_MICROSECOND)
        for brief in (True, True, True, False):
            excess = meter.measure(brief).time.typical - sound * SLOWDOWN
            idling.cycles[launch] = max(idling.cycles[launch] - int(excess * _CYCLES_A_MICROSECOND), 0)
    idling.TABLE.write_text(json.dumps(idling.cycles))


if __name__ == "__main__":
    _fit(json.load(sys.stdin))
