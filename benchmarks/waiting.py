"""On a GPU: how long a verdict takes.

python -m benchmarks.waiting [cold] [chunk_gla] [watch] [identical] [host] [bisect]

`chunk_gla` needs the packages of examples/fla. `cold` and `chunk_gla` bring an empty compile cache of their own.
For the others, fill the usual one first with `nox -s correctness perf`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from kernelgate import git

from .gate_trials import plants
from .scratch import Session, commit, edit, nox, scratch_copy

_SAVES = 3
_COMMITS, _SLOW_COMMIT = 64, 41
_ADDED_MICROSECONDS = (3, 5, 15)
_CHUNK_GLA = """
[ops.chunk_gla]
kernel = "suites.chunked:gla"
reference = "fla.ops.gla.naive:naive_recurrent_gla"
inputs = "suites.inputs:gla"
[[ops.chunk_gla.correctness]]
cases = [{ batch = 1, length = 100, heads = 2, size = 64, dtype = "bfloat16" }]
"""
_CHUNKED = """
from fla.ops.gla import chunk_gla

def gla(q, k, v, gk, **state):
    return chunk_gla(q, k, v, gk, **state)
"""
_DELAYED_OPERATOR = """
[ops.added_{0}_us]
kernel = "kernels.added_{0}_us:softmax"
reference = "refs.softmax:softmax"
inputs = "kernels.added_{0}_us:inputs"
[[ops.added_{0}_us.perf]]
cases = [{{ cols = 128 }}]
modes = ["forward"]
"""
_DELAYED = """
from time import perf_counter
import torch
from kernels.softmax import softmax as prompt

def inputs(cols, device):
    return {"x": torch.randn(2048, cols, device=device)}

def softmax(x):
    until = perf_counter() + 0e-6
    while perf_counter() < until:
        pass
    return prompt(x)
"""


def cold(copy: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        _show("the bundled cases, cold", nox(copy, "correctness", TRITON_CACHE_DIR=cache))


def chunk_gla(copy: Path) -> None:
    suites = copy / "examples/fla/suites"
    (suites / "manifest.toml").write_text(_CHUNK_GLA)
    (suites / "chunked.py").write_text(_CHUNKED)
    shutil.copy(copy / "noxfile.py", suites.parent)
    path = os.pathsep.join(filter(None, [str(copy / "src"), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as cache:
        _show("one case of chunk_gla, cold", nox(suites.parent, "correctness", TRITON_CACHE_DIR=cache, PYTHONPATH=path))


def watch(copy: Path) -> None:
    """Each save changes a kernel's code, so that it has to be compiled."""
    command = [sys.executable, "-m", "nox", "-s", "watch", "--", "--op", "softmax"]
    factor = "(1.0 / tl.sum("
    with subprocess.Popen(command, cwd=copy, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:

        def until_it_rests() -> None:
            assert process.stdout
            next(line for line in process.stdout if line.startswith("Watching"))

        try:
            until_it_rests()
            for save in range(1, _SAVES + 1):
                time.sleep(3)  # an author's pause, in which the workers get ready
                edit(copy / "kernels/softmax.py", factor, factor := f"((1.0 + {save}e-9) / tl.sum(")
                saved = time.monotonic()
                for has_one in (False, True):
                    while _has_a_verdict(copy / ".kernelgate/watch/run.json") != has_one:
                        time.sleep(0.01)
                first = time.monotonic() - saved
                until_it_rests()
                print(f"a save's first verdict: {first:.1f} s; its last: {time.monotonic() - saved:.1f} s", flush=True)
        finally:
            os.killpg(process.pid, signal.SIGINT)
            process.communicate()


def identical(copy: Path) -> None:
    with (copy / "kernels/_launch.py").open("a") as shared:
        shared.write("\n# A change that alters no compiled code\n")
    session = nox(copy, "gate", "--base", "main", "--all", "-k", "/forward or /backward or /full")
    _show("a gate of every perf case", session)
    print(f"  {sum(it.get('reason') == 'identical' for it in session.run['results'])} were identical")


def host(copy: Path) -> None:
    """Gate a small softmax with a wait on the host before its launch, and then against itself."""
    (copy / "suites/manifest.toml").write_text("".join(map(_DELAYED_OPERATOR.format, _ADDED_MICROSECONDS)))
    for added in _ADDED_MICROSECONDS:
        (copy / f"kernels/added_{added}_us.py").write_text(_DELAYED)
    commit(copy)
    for added in _ADDED_MICROSECONDS:
        edit(copy / f"kernels/added_{added}_us.py", "0e-6", f"{added}e-6")
    for result in nox(copy, "gate", "--base", "main").run["results"]:
        for it in (it for it in result["comparisons"] if it["metric"] in ("host_us", "wall_us")):
            before, after = it["before"]["typical"], it["after"]["typical"]
            print(f"{result['op']}, {it['metric']}: {it['verdict']}, {before:.1f} → {after:.1f} µs")
    subprocess.run(["git", "checkout", "-q", "."], cwd=copy, check=True)
    _show("identical code", nox(copy, "calibrate", "--repeats", "20"))


def bisect(copy: Path) -> None:
    """Search 64 commits, each of which edits softmax, for the one that slows it by 5%."""
    case = "softmax/cols:4096/dtype:float32/rows:2048/forward"
    # The plant costs time on the host too, which must not give it away.
    edit(copy / "suites/manifest.toml", "[ops.softmax]\n", "[ops.softmax]\nthresholds.wall_time = 9.0\n")
    commit(copy)
    for number in range(1, _COMMITS + 1):
        if number == _SLOW_COMMIT:
            plants.slowdown(copy, {case: "_softmax_forward"})
        with (copy / "kernels/softmax.py").open("a") as kernel:
            kernel.write(f"\n# Change {number}\n")
        commit(copy)
    session = nox(copy, "bisect", "--good", f"HEAD~{_COMMITS}", "--case", case)
    planted = git.resolve_commit(copy, f"HEAD~{_COMMITS - _SLOW_COMMIT}")
    _show(
        f"bisect, {'found' if any(line == f'First bad commit: {planted}' for _, line in session.lines) else 'missed'}",
        session,
    )


def _has_a_verdict(report: Path) -> bool:
    with suppress(FileNotFoundError):
        return any(result["verdict"] != "skipped" for result in json.loads(report.read_text())["results"])
    return False


def _show(title: str, session: Session) -> None:
    verdicts = dict(Counter(result["verdict"] for result in session.run["results"]))
    print(f"{title}: {session.run['verdict']} in {session.seconds:.1f} s, {verdicts}", *session.run.get("notes", []))
    for result in session.run["results"]:
        if result["verdict"] in ("failed", "error", "regressed", "undecided"):
            print(f"  {result['id']}: {result['message']}")


def main() -> None:
    parts = {part.__name__: part for part in (cold, chunk_gla, watch, identical, host, bisect)}
    for name in sys.argv[1:] or parts:
        with scratch_copy() as copy:
            parts[name](copy)


if __name__ == "__main__":
    main()
