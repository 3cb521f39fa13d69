"""The workflows and recipes: each fits its service's schema, and their scripts run on real repositories."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from support.commands import COMMAND, environment
from support.paths import REPOSITORY
from support.projects import SampleProject, sample_entry

WORKFLOWS, RECIPES = REPOSITORY / "ci/workflows", REPOSITORY / "ci/recipes"


def steps_of(path, job):
    return {it.get("name"): it for it in yaml.safe_load(path.read_text())["jobs"][job]["steps"]}


def shell(script, folder, **variables):
    path = os.pathsep.join([str(folder.parent / "bin"), os.environ["PATH"]])
    variables = environment(PATH=path, CUDA_VISIBLE_DEVICES="") | {name: str(it) for name, it in variables.items()}
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)


def program(folder, name, script):
    (path := folder / "bin" / name).parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def clone(tmp_path):
    """A clone whose work has broken the one case of the project in its folder `my kernels`."""
    origin = SampleProject(tmp_path / "origin")
    SampleProject(origin.root / "my kernels", sample_entry("a", "sound", correctness="grid.n = 9"))
    origin.commit()
    origin.git("clone", "-q", ".", str(tmp_path / "clone"))
    with (tmp_path / "clone/my kernels/doubling.py").open("a") as module:
        module.write("\ndef sound(x): return 3 * x\n")
    program(tmp_path, "kernelgate", f'exec {" ".join(COMMAND)} "$@"')
    return tmp_path / "clone"


def test_init_in_a_subfolder_writes_a_workflow_at_the_top_that_gates_a_merge_group(clone):
    folder = clone / "my kernels"
    subprocess.run([*COMMAND, "init"], cwd=folder, env=environment(), check=True)
    assert not (folder / ".github").exists()
    [path] = (clone / ".github/workflows").iterdir()
    workflow = yaml.safe_load(path.read_text())
    assert "merge_group" in workflow[True]  # YAML reads `on` as true
    assert clone / workflow["jobs"]["gate"]["env"]["PROJECT"] == folder
    script = f"cd 'my kernels'; {steps_of(path, 'gate')['Gate']['run']}"
    done = shell(script, clone, BASE="origin/main", GITHUB_WORKSPACE=clone, GITHUB_ACTIONS="true")
    assert (done.returncode, (clone / ".kernelgate/gate/summary.md").exists()) == (1, True), done
    assert done.stdout.splitlines()[-1].startswith("::error title=failed")


def test_an_error_leaves_githubs_commands_working(clone):
    done = shell("kernelgate gate --base '\n::error::nowhere'", clone, GITHUB_ACTIONS="true")
    first, *_, last = done.stderr.splitlines()
    assert (done.returncode, last) == (2, f"::{first.removeprefix('::stop-commands::')}::")


def test_the_history_outlasts_each_nights_checkout(clone, tmp_path):
    script = steps_of(WORKFLOWS / "kernelgate-nightly.yml", "keep")["Add tonight's runs to the history"]["run"]
    for night in ("first", "second"):
        (tonight := tmp_path / f"{night}-temp/tonight/history").mkdir(parents=True)
        (tonight / f"{night}.json").write_text("{}")
        subprocess.run(["git", "clone", "-q", "origin", night], cwd=tmp_path, check=True)
        done = shell(script, tmp_path / night, RUNNER_TEMP=tonight.parents[1], GITHUB_WORKSPACE=tmp_path / night)
        assert done.returncode == 0, done
    kept = shell("git ls-tree --name-only kernelgate-history", tmp_path / "origin")
    assert kept.stdout.split() == ["first.json", "second.json"]


def test_each_recipe_blocks_a_wrong_kernel(clone, tmp_path):
    program(tmp_path, "buildkite-agent", f"cat > {tmp_path}/annotation")
    scripts = [
        *yaml.safe_load((RECIPES / "gitlab-ci.yml").read_text())["kernelgate"]["script"],
        yaml.safe_load((RECIPES / "buildkite.yml").read_text())["steps"][0]["command"].replace("$$", "$"),
        (RECIPES / "slurm.sh").read_text(),
    ]
    program(tmp_path, "kernelgate", f'exec {" ".join(COMMAND)} "$@" --workers 0')
    variables = {"CI_MERGE_REQUEST_DIFF_BASE_SHA": "HEAD", "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "main"}
    for script in scripts:
        done = shell(f"cd 'my kernels'\n{script}", clone, BASE="origin/main", SLURM_CPUS_PER_TASK=1, **variables)
        report = clone / "my kernels/.kernelgate/gate/run.json"
        assert (done.returncode, json.loads(report.read_text())["verdict"]) == (1, "fail"), done
        report.unlink()
    assert "wrong values" in (tmp_path / "annotation").read_text()


@pytest.mark.parametrize("name", ["gitlab-ci", "buildkite"])
def test_a_recipe_fits_its_services_schema(name):
    command = [sys.executable, "-m", "check_jsonschema", f"--builtin-schema=vendor.{name}", RECIPES / f"{name}.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done


def test_the_workflows_pass_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    workflows = [*WORKFLOWS.glob("*.yml"), REPOSITORY / "src/kernelgate/starter/workflow.yml"]
    command = ["actionlint", "-config-file", WORKFLOWS / "actionlint.yaml", *workflows]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (len(workflows), done.returncode, done.stdout) == (5, 0, "")
