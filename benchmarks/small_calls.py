"""On a GPU: wall time at the smallest size of each sweep, beside an earlier commit's kernels and eager torch.

python -m benchmarks.small_calls COMMIT

One gate times both, with today's references and inputs. Softmax gets one more peer, which shows what autograd and a
launch cost by themselves: an autograd function that only copies.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from .scratch import ROOT, commit, edit, nox, scratch_copy

SMALLEST = (
    "softmax/cols:128/dtype:bfloat16",
    "2048x1024",
    "length:32/",
    "(max_seq_len:256/ and batch:512)",
    "head_dim:32/seq_len:256/",
)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.clone()


def only_copy(x: torch.Tensor) -> torch.Tensor:
    return _Copy.apply(x)


def _keep_eager_peers(manifest: Path) -> None:
    edit(manifest, 'liger = { setup = "suites.softmax:liger" }', 'only_copy = "benchmarks.small_calls:only_copy"')
    manifest.write_text(re.sub(r"(?m)^peers(\.\w+\.setup = .*| = \[.*\])\n", "", manifest.read_text()))


def _commit_earlier_kernels(copy: Path, earlier: str) -> None:
    """Commit an earlier commit's kernels as the gate's base, and put today's back as the uncommitted change."""
    shutil.rmtree(copy / "kernels")
    archive = subprocess.run(["git", "archive", earlier, "kernels"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "x"], cwd=copy, check=True, input=archive.stdout)
    commit(copy)
    shutil.rmtree(copy / "kernels")
    shutil.copytree(ROOT / "kernels", copy / "kernels")


def _row(result: dict[str, Any]) -> str:
    compared = {each["metric"]: each for each in result.get("comparisons", [])}
    if not compared.keys() >= {"device_us", "wall_us"}:
        return f"| {result['id']} | | | | {result['message']} |"
    before, after = (compared["wall_us"][side]["typical"] for side in ("before", "after"))
    peers = ", ".join(
        f"{name} {peer['measurement']['metrics']['wall_us']['typical']:,.0f}"
        for name, peer in result.get("peers", {}).items()
        if "measurement" in peer
    )
    device = compared["device_us"]["after"]["typical"]
    return f"| {result['id']} | {device:,.1f} | {after:,.0f} | {after / before:.2f} | {peers} |"


def main(earlier: str) -> None:
    with scratch_copy() as copy:
        _keep_eager_peers(copy / "suites/manifest.toml")
        _commit_earlier_kernels(copy, earlier)
        cases = f"({' or '.join(SMALLEST)}) and (/forward or /full)"
        gate = nox(copy, "gate", "--base", "main", "--all", "--peers", "-k", cases)
    print(f"exit {gate.code} on {gate.run['environment']['hardware']}")
    print("| case | device, µs | wall, µs | as a share of the earlier | peers' wall, µs |\n|---|---|---|---|---|")
    for result in gate.run["results"]:
        if result["kind"] == "perf":
            print(_row(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
