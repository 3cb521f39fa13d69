"""Built bases, `--resume` and shards notice any input that changed, and nothing else."""

import os
import shutil

import pytest
from support.commands import environment
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

from kernelgate.records.tree import Tree
from kernelgate.run import sources

RUN = '{"format": 1, "command": "gate"}'
INPUTS = {
    "mine/generated.py": "FACTOR = 2",
    "build/lib/fast.so.1": "code",
    "mine/tuned.ignored": "2",
    "configs/run.json": '{"epochs": 1}',
    "configs/journal.jsonl": "{}",
    "configs/tuned.json": "2",
    "large.bin": "0" * (2 << 20),
}
IGNORED = {".gitignore": "generated.py\nbuild/\n*.ignored\ncache/\n.cache/\n"}


def digests_of(root):
    return sources.digest_project_files(root, sources.source_files(Tree(str(root), (".",))))


@pytest.fixture
def project(tmp_path):
    project = FakeDeviceProject(tmp_path / "project", INPUTS | IGNORED)
    project.commit()
    return project


@pytest.mark.parametrize("name", INPUTS)
def test_an_edit_changes_the_digest_even_with_the_same_size_and_time(project, name):
    before, status = digests_of(project.root), (project.root / name).stat()
    project.write(name, INPUTS[name][:-1] + "3")
    os.utime(project.root / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert {name for name, _ in before.items() ^ digests_of(project.root).items()} == {name}


def test_two_checkouts_agree_whatever_runs_have_left_in_them(project, tmp_path, monkeypatch):
    other = shutil.copytree(project.root, tmp_path / "other", copy_function=shutil.copy)
    left = {"shard-1/run.json": RUN, "shard-1/dumps/a.pt": "", "shard-1.log": "text", "mine/out/run.json": RUN}
    project.change(left | {"cache/launcher.so": "", ".cache/bases/tree/a.py": ""})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.root / "cache"))
    assert digests_of(project.root) == digests_of(other)


def with_a_toolchain(project, folder):
    """Give the project a compiler on its path and an installed package, and return a function that alters each."""
    compiler, record = folder / "bin/some-cc", folder / "site-packages/lib-1.0.dist-info/RECORD"
    for path in (compiler, record):
        path.parent.mkdir(parents=True)
        path.write_text("#!/bin/sh\n")
    compiler.chmod(0o755)
    project.variables["PATH"] = f"{compiler.parent}:{os.environ['PATH']}"
    project.variables["PYTHONPATH"] = f"{environment()['PYTHONPATH']}:{folder / 'site-packages'}"
    return {
        "$SOME_FLAGS": lambda: project.variables.update(SOME_FLAGS="-DPLAINLY_SLOW"),
        "some-cc": lambda: compiler.write_text("#!/bin/sh\n# newer\n"),
        "lib-1.0": lambda: record.write_text("lib.py,sha256=other,1\n"),
    }


def another_job(project):
    project.variables |= {"GITHUB_RUN_ID": "2", "CI_JOB_ID": "7", "DEPLOY_TOKEN": "made-up-for-this-job-only"}


def test_a_base_is_built_again_for_another_flag_compiler_or_package_but_not_for_another_job(tmp_path):
    builds = tmp_path / "builds"
    project = FakeDeviceProject(
        tmp_path / "project", {MANIFEST: f'build = "echo >> {builds}"\n{operator_entry(perf="")}'}
    )
    alterations = with_a_toolchain(project, tmp_path)
    project.commit()

    def count_after_a_gate():
        project.gate("--all")
        return builds.read_text().count("\n")

    assert count_after_a_gate() == 1
    another_job(project)
    assert count_after_a_gate() == 1
    for count, alter in enumerate(alterations.values(), start=2):
        alter()
        assert count_after_a_gate() == count


@pytest.mark.parametrize("what", ["$SOME_FLAGS", "some-cc", "lib-1.0", "mine/generated.py"])
def test_resume_names_the_input_that_changed(project, tmp_path, what):
    stops = "if len(x) == 2 and os.path.exists('../stop'): raise KeyboardInterrupt"
    sizes = operator_entry(correctness="grid.n = [1, 2]", perf="")
    project.change({"mine/double.py": kernel_source(cost=stops, before="import os"), MANIFEST: sizes, "../stop": ""})
    alterations = with_a_toolchain(project, tmp_path)
    alterations["mine/generated.py"] = lambda: project.write("mine/generated.py", "FACTOR = 3")
    project.variables["SOME_FLAGS"] = "-DPLAINLY_FAST"
    out = tmp_path / "out"
    assert project.kernelgate("correctness", "--quick", out=out).code == 130
    assert "PLAINLY_FAST" not in (out / "journal.jsonl").read_text()
    another_job(project)
    assert project.kernelgate("correctness", "--quick", "--resume", out=out).code == 130

    alterations[what]()
    refused = project.kernelgate("correctness", "--quick", "--resume", out=out)
    assert (refused.code, refused.stderr.strip().endswith(what)) == (2, True)
