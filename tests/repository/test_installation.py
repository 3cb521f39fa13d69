"""kernelgate as a new user gets it: installed, and far from this checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.commands import environment
from support.paths import REPOSITORY

from benchmarks.scratch import scratch_copy

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
IDENTITY = {f"GIT_{who}_{what}": "a@example.invalid" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    with scratch_copy() as copy:
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, copy], check=True)
        for name, source in (("git", f"git+{copy.as_uri()}"), ("wheel", *folder.glob("*.whl"))):
            subprocess.run([*PIP, "install", *OFFLINE, "--target", folder / name, source], check=True)
    return folder / "wheel", folder / "git"


def shell(command, folder, site):
    # The tutorial's verdicts are those of a machine without a GPU.
    variables = environment(PYTHONPATH=str(site), PATH=f"{site}/bin:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="")
    return subprocess.run(command, shell=True, cwd=folder, env=variables | IDENTITY, capture_output=True, text=True)


def test_a_wheel_and_a_git_url_install_the_same_single_package(sites, tmp_path):
    wheel, git = (
        {path.relative_to(site): path.read_bytes() for path in site.glob("kernelgate/**/*.*") if path.suffix != ".pyc"}
        for site in sites
    )
    assert wheel == git
    assert {path.name for path in sites[0].iterdir() if path.suffix != ".dist-info"} == {"bin", "kernelgate"}
    program = "import kernelgate.kernels, kernelgate.refs; print(kernelgate.kernels.__file__)"
    assert shell(f"{sys.executable} -c '{program}'", tmp_path, sites[1]).stdout.startswith(str(sites[1]))


def follow(part, folder, site):
    """Run the commands of a part of the tutorial, and give the output of each."""
    text = (REPOSITORY / "docs/tutorial.md").read_text().split("## Start a project")[part]
    outputs = []
    for command in (line for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in block.splitlines()):
        done, ending = shell(command, folder, site), re.search(r"# exit (\d): (.*)", command)
        assert done.returncode == (int(ending[1]) if ending else 0), done
        assert not ending or ending[2] in done.stdout
        outputs.append(done.stdout)
    return outputs


def test_the_tutorial_adopts_a_library_and_blocks_a_wrong_value_and_a_slowdown(sites, tmp_path):
    folder = shutil.copytree(REPOSITORY / "examples/library", tmp_path / "ma bibliothèque")
    assert "Adopted 11 tests in 1 file: 11 passed" in follow(0, folder, sites[0])[1]
    results = json.loads((folder / ".kernelgate/gate/run.json").read_text())["results"]
    blocked = {(it["op"], it["verdict"]) for it in results if it["verdict"] in ("failed", "regressed")}
    assert blocked == {("pytest", "failed"), ("rotate_pairs", "failed"), ("kl_div", "regressed")}
    assert {it["op"] for it in results if it.get("not_affected")} == {"rms_norm", "write_pages"}


def test_the_tutorial_from_an_empty_folder(sites, tmp_path):
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    assert len(follow(1, folder, sites[0])) == 10
    assert "- gate" in shell(f"{sys.executable} -m nox --list", folder, sites[0]).stdout


def test_init_overwrites_nothing_and_list_imports_no_torch(sites, tmp_path):
    own = {"noxfile.py": "mine", "suites/square.py": "mine", ".github/workflows/kernelgate.yml": "mine"}
    for name, text in own.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert shell("kernelgate init", tmp_path, sites[1]).returncode == 0
    assert {name: (tmp_path / name).read_text() for name in own} == own
    assert "suites.kernelgate_square:kernel" in (tmp_path / "suites/manifest.toml").read_text()
    assert (tmp_path / "noxfile_kernelgate.py").exists()
    assert "created" not in shell("kernelgate init", tmp_path, sites[1]).stdout

    listed = shell("PYTHONPROFILEIMPORTTIME=1 kernelgate list", tmp_path, sites[1])
    assert "square: 6 correctness, 9 perf\n  square/dtype:float32/n:1\n" in listed.stdout
    assert "msgspec" in listed.stderr
    assert "torch" not in listed.stderr


def test_installing_adds_no_pytest_plugin(sites):
    [entry_points] = sites[0].glob("*.dist-info/entry_points.txt")
    assert re.findall(r"\[(.*)\]", entry_points.read_text()) == ["console_scripts"]
