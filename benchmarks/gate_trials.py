"""On a GPU: the gate's false alarms, the planted regressions that it catches and their causes, and its duration.

python -m benchmarks.gate_trials [identical] [disturbed] [planted] [duration]
"""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .scratch import edit, nox, scratch_copy

_SPIN_ON_CPU = "while True: pass"
_SPIN_ON_GPU = "import torch\nx = torch.randn(4096, 4096, device='cuda')\nwhile True: (x @ x).sum().item()"
_ALLOCATION = "    cols = result.shape[-1]\n"
# What is added to softmax's launcher after it has allocated its result.
_PLANTS = {
    "2% more memory": "    spare = result.new_empty(result.numel() // 50)\n",
    "a host sync": "    torch.cuda.current_stream().synchronize()\n",
}


@contextmanager
def running(program: str, copies: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(copies)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def calibrate(copy: Path, title: str, repeats: int, *selection: str) -> None:
    session = nox(copy, "calibrate", "--repeats", str(repeats), *selection)
    results = session.run["results"]
    over_10_us = [it for it in results if it["measurement"]["metrics"]["device_us"]["p50"] > 10]
    finds = sum((it.get("smallest_slowdown") or 1) <= 0.0501 for it in over_10_us)
    print(f"{title}, {len(results)} cases in {session.seconds:.0f} s: {' '.join(session.run['notes'])}")
    print(f"  in replays, 5% is found 19 times in 20 for {finds} of {len(over_10_us)} cases over 10 µs", flush=True)


def gate(copy: Path, title: str, *arguments: str) -> None:
    session = nox(copy, "gate", "--base", "main", *arguments)
    timed = [it for it in session.run["results"] if it["kind"] == "perf"]
    print(f"{title}: exit {session.code} in {session.seconds:.0f} s, {dict(Counter(it['verdict'] for it in timed))}")
    for result in [it for it in timed if it["verdict"] in ("regressed", "undecided")][:2]:
        print(f"  {result['id']}: {result['message']}", flush=True)


def main(parts: list[str]) -> None:
    with scratch_copy() as copy:
        kernel = copy / "kernels/softmax.py"
        sound = kernel.read_text()
        if "identical" in parts:
            calibrate(copy, "identical code", 12)
            with running(_SPIN_ON_CPU, os.cpu_count() or 1):
                calibrate(copy, "with all cores busy", 5)
            for _ in range(3):
                gate(copy, "the whole command", "--all")
        if "disturbed" in parts:
            with running(_SPIN_ON_GPU, 1):
                calibrate(copy, "with a second process on the GPU", 3, "--op", "softmax")
        for title, line in _PLANTS.items() if "planted" in parts else []:
            edit(kernel, _ALLOCATION, line + _ALLOCATION)
            gate(copy, title)
            kernel.write_text(sound)
        if "duration" in parts:
            kernel.write_text(f"{sound}\n# A change to one operator\n")
            for cache in ("cold", "warm"):
                gate(copy, f"a change to one operator, {cache} cache")


if __name__ == "__main__":
    main(sys.argv[1:] or ["identical", "disturbed", "planted", "duration"])
