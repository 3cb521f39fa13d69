"""python -m benchmarks.gate_trials [identical] [busy] [whole] [shared] [slower] [memory] [sync] [duration]"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..scratch import ROOT, Session, nox, scratch_copy
from . import plants

Json = dict[str, Any]

_SPIN_ON_CPU = "while True: pass"
_SPIN_ON_GPU = "import torch\nx = torch.randn(4096, 4096, device='cuda')\nwhile True: (x @ x).sum().item()"
# Every perf case but the wide softmax and the two longest, which would take much of the time.
_CASES = ("-k", "(forward or (backward or full) and not max_seq_len:1024) and not (cols:32768 or cols:131072)")
_SHORTEST_US = 10


@contextmanager
def running(program: str, copies: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(copies)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


class Trials:
    def __init__(self, copy: Path, out: Path, repeats: int | None) -> None:
        self._copy, self._out, self._repeats = copy, out, repeats

    def identical(self) -> None:
        self._run("identical", "calibrate", "--repeats", str(self._repeats or 14), *_CASES)

    def busy(self) -> None:
        with running(_SPIN_ON_CPU, os.cpu_count() or 1):
            self._run("busy", "calibrate", "--repeats", str(self._repeats or 3), *_CASES)

    def whole(self) -> None:
        for repeat in range(self._repeats or 3):
            self._gate(f"whole-{repeat}", *_CASES)

    def shared(self) -> None:
        one_of_each = {(it["op"], it["mode"] == "forward"): it for it in self._cases(longest_us=100)}.values()
        with running(_SPIN_ON_GPU, 1):
            self._run("shared", "calibrate", "--repeats", str(self._repeats or 2), *_selecting(list(one_of_each)))

    def slower(self) -> None:
        heaviest = {
            it["id"]: max(it["measurement"]["kernels"], key=lambda kernel: ("grid" in kernel, kernel["device_us"]))[
                "name"
            ]
            for it in self._cases(shortest_us=0)
        }
        plants.slowdown(self._copy, heaviest)

        def names_a_slowed_kernel(result: Json) -> bool:
            return any(cause.partition(":")[0] in heaviest.values() for cause in result["causes"][:1])

        for repeat in range(self._repeats or 1):
            self._planted(f"slower-{repeat}", self._cases(), "device_us", names_a_slowed_kernel)

    def memory(self) -> None:
        plants.more_memory(self._copy)
        cases = [it for it in self._cases() if it["op"] in ("softmax", "sparsemax")]
        self._planted("memory", cases, "peak_bytes", lambda it: "peak" in it["causes"][0])

    def sync(self) -> None:
        plants.host_sync(self._copy)
        self._planted("sync", self._cases(longest_us=700), "syncs", lambda it: "host syncs" in " ".join(it["causes"]))

    def duration(self) -> None:
        with (self._copy / "kernels/softmax.py").open("a") as kernel:
            kernel.write("\n# A change to one operator\n")
        for repeat in range(self._repeats or 2):
            self._gate(f"duration-{repeat}")

    def _cases(self, shortest_us: float = _SHORTEST_US, longest_us: float = float("inf")) -> list[Json]:
        survey = self._out / "identical" / "run.json"
        if not survey.exists():
            self._run("identical", "calibrate", "--repeats", "1", *_CASES)
        return [it for it in json.loads(survey.read_text())["results"] if shortest_us < _device_us(it) < longest_us]

    def _planted(self, title: str, cases: list[Json], metric: str, has_the_cause: Callable[[Json], bool]) -> None:
        results = self._gate(title, *_selecting(cases)).run["results"]
        compared = [(it, each) for it in results for each in it.get("comparisons", []) if each["metric"] == metric]
        caught = [it for it, each in compared if each["verdict"] == "regressed"]
        print(f"  caught {len(caught)} of {len(cases)}, {sum(map(has_the_cause, caught))} with the planted cause")
        if sizes := sorted(it["after"]["typical"] / b - 1 for _, it in compared if (b := it["before"]["typical"])):
            print(f"  measured {sizes[0]:+.1%} to {sizes[-1]:+.1%}, median {statistics.median(sizes):+.1%}")

    def _gate(self, title: str, *arguments: str) -> Session:
        return self._run(title, "gate", "--base", "main", *arguments)

    def _run(self, title: str, command: str, *arguments: str) -> Session:
        session = nox(self._copy, command, "--out", str(self._out / title), *arguments)
        results = [it for it in session.run["results"] if not it.get("not_affected")]
        verdicts = dict(Counter(it["verdict"] for it in results))
        print(
            f"{title}: {session.run['verdict']} in {session.seconds:.0f} s, {verdicts}", *session.run.get("notes", [])
        )
        return session


def _device_us(result: Json) -> float:
    return float(result["measurement"]["metrics"]["device_us"]["typical"])


def _selecting(results: list[Json]) -> list[str]:
    return [word for result in results for word in ("--case", result["id"])]


def main() -> None:
    parts = [name for name in vars(Trials) if not name.startswith("_")]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help="each may say its repeats, as in identical=5")
    parser.add_argument("--repeats", type=int, help="of each part, in place of its own number")
    parser.add_argument("--out", type=Path, default=ROOT / ".kernelgate/gate-trials", help="for the reports")
    arguments = parser.parse_args()
    with scratch_copy() as copy:
        for part in arguments.parts:
            name, _, repeats = part.partition("=")
            getattr(Trials(copy, arguments.out.resolve(), int(repeats or 0) or arguments.repeats), name)()
            for undo in (["checkout", "-q", "."], ["clean", "-fdq"]):
                subprocess.run(["git", *undo], cwd=copy, check=True)


if __name__ == "__main__":
    main()
