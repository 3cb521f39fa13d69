"""`kernelgate gate` on real kernels and real git repositories."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from support.commands import environment
from support.projects import SampleProject, sample_entry

from kernelgate.records.metrics import WORK_COUNTS

AT_BASE = {"steady": "sound", "memory": "sound", "wrapper": "sound", "large": "sound", "wrong": "sound"}
AT_BASE |= {"mended": "raises", "mended_when_large": "wrong_when_large", "dropped": "sound"}
CHANGED = {"steady": "sound", "memory": "doubles_memory", "wrapper": "sleeps", "large": "wrong_when_large"}
CHANGED |= {"wrong": "wrong", "mended": "sound", "mended_when_large": "sleeps", "added": "sound"}


def write_operators(project, kernels):
    """The manifest names the same paths on both sides, so a mix-up of the trees would hide every change."""
    project.write("chosen.py", "".join(f"from doubling import {kernel} as {op}\n" for op, kernel in kernels.items()))
    # With the same reference as the one that is dropped, the added operator would be that one renamed.
    references = {op: "narrows" if op == "added" else "double" for op in kernels}
    entries = (
        sample_entry(op, "KERNEL", reference=references[op]).replace("doubling:KERNEL", f"chosen:{op}")
        for op in kernels
    )
    project.write("suites/manifest.toml", "".join(entries))


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".kernelgate" not in path.parts)
    return {path: path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A project in a subfolder, on a branch that main has moved on from, with staged and unstaged changes."""
    repository = tmp_path_factory.mktemp("gate")
    subprocess.run(["git", "init", "-q", "-b", "main", repository], check=True)
    project = SampleProject(repository / "sub folder")
    write_operators(project, AT_BASE)
    project.write(".gitattributes", "chosen.py export-ignore\n")
    project.commit()
    merge_base = project.git("rev-parse", "HEAD")
    project.git("branch", "feature")
    write_operators(project, CHANGED)
    project.commit()
    project.git("checkout", "-q", "feature")
    write_operators(project, CHANGED)
    project.git("add", "suites")
    os.utime(project.root / "doubling.py", (1e9, 1e9))  # git would like to refresh the index for this
    before = snapshot(repository)
    finished = project.kernelgate(
        "gate", "--base", "main", "--all", PYTHONPATH=f"{environment()['PYTHONPATH']}:{project.root}"
    )
    return SimpleNamespace(finished=finished, merge_base=merge_base, before=before, after=snapshot(repository))


def test_each_change_gets_its_verdict(story):
    assert story.finished.code == 1
    assert story.finished.run["base"] == story.merge_base
    assert {each["op"]: each["verdict"] for each in story.finished.run["results"] if each["kind"] == "perf"} == {
        "steady": "unchanged",
        "memory": "regressed",
        "wrapper": "regressed",
        "large": "failed",
        "wrong": "skipped",
        "mended": "new",
        "mended_when_large": "new",
        "added": "new",
        "dropped": "missing",
    }
    assert story.finished.result("wrong", "correctness")["verdict"] == "failed"


def test_the_summary_names_the_cause_and_the_command(story):
    summary = (story.finished.out / "summary.md").read_text()
    assert "peak memory 256 KiB → 512 KiB" in summary
    assert summary.index("The gate is weakened for dropped") < summary.index("**Regressed")
    assert "kernelgate gate --base main --case wrapper/n:65536/forward" in summary


def test_work_tree_index_and_branches_are_left_as_they_were(story):
    assert story.after == story.before


@pytest.fixture
def committed(tmp_path):
    project = SampleProject(tmp_path / "project")
    write_operators(project, {"only": "sound"})
    project.commit()
    return project


def test_identical_code_passes_and_shows_drift(committed):
    committed.kernelgate("perf", "--accept", "--workers", "0")
    committed.commit()
    finished = committed.kernelgate("gate", "--base", "HEAD", "--workers", "0")
    assert (finished.code, finished.run["verdict"]) == (0, "pass")
    assert [each["metric"] for each in finished.result("only", "perf")["drift"]] == [
        "wall_us",
        "peak_bytes",
        *WORK_COUNTS,
    ]
    assert committed.git("status", "--porcelain") == ""


BRANCHING = """
    import functools, torch, triton, triton.language as tl

    def double(x): return x + x
    def inputs(n, device): return (torch.randn(n),)

    @triton.jit
    def _twice(x): return x * 2.0

    @triton.jit
    def _portable(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(y_ptr + at, _twice(tl.load(x_ptr + at, at < n)), at < n)

    @triton.jit
    def _for_a_gpu(x_ptr, y_ptr, n, BLOCK: tl.constexpr): tl.store(y_ptr, tl.load(x_ptr) * 2.0)

    # What Python 3.14 runs when Triton reads a kernel's signature.
    exec((lambda: 0).__code__.replace(co_name="__annotate__", co_firstlineno=_for_a_gpu.fn.__code__.co_firstlineno))

    @functools.cache
    def _block(): return int(64 * 2.0)

    def _when_long(x): return x * 2.0

    def ours(x):
        if x.numel() > _block():
            return _when_long(x)
        y = torch.empty(x.shape)
        (_for_a_gpu if x.is_cuda else _portable)[(1,)](x.contiguous(), y, x.numel(), _block())
        return y
"""


def test_without_a_gpu_a_changed_kernel_that_only_a_gpu_takes_is_undecided(tmp_path):
    project = SampleProject(tmp_path, sample_entry("ours", "ours", module="branching", correctness="grid.n = [9, 200]"))
    project.write("branching.py", BRANCHING)
    project.commit()
    project.edit("branching.py", "* 2.0", "* 2")
    finished = project.kernelgate("gate", "--base", "main", "--workers", "0")
    finished.assert_outcome(3, gap="kernel_not_run")
    assert finished.run["reasons"] == ["1 changed line of kernels in branching.py ran in no case that judged values"]
    assert "def _for_a_gpu" in finished.stdout


def test_a_base_that_imports_the_work_tree_is_not_a_pass(committed):
    committed.write(
        "chosen.py",
        f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("loaded", {str(committed.root / "doubling.py")!r})
        sys.modules["loaded"] = loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        only = loaded.double
        """,
    )
    committed.commit()
    finished = committed.kernelgate("gate", "--base", "HEAD", "--workers", "0")
    finished.assert_outcome(3, reason="wrong_code")
    assert "from the work tree" in finished.result("only", "perf")["message"]


def test_a_base_that_git_cannot_give(committed, tmp_path):
    assert "git knows no commit 'absent'" in committed.kernelgate("gate", "--base", "absent").stderr
    committed.git("branch", "old")
    committed.write("more.txt", "more")
    committed.commit()
    committed.git(
        "clone", "-q", "--depth", "1", "--no-single-branch", committed.root.as_uri(), str(tmp_path / "shallow")
    )
    shallow = SampleProject(tmp_path / "shallow").kernelgate("gate", "--base", "origin/old")
    assert shallow.code == 2
    assert "git fetch --unshallow" in shallow.stderr
    outside = SampleProject(tmp_path / "no git", sample_entry("sound", "sound")).kernelgate("gate", "--base", "main")
    assert outside.code == 2
    assert "git repository" in outside.stderr
