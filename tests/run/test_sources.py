"""Which files count as a project's source."""

import pytest
from support.projects import SampleProject

from kernelgate.records.tree import Tree
from kernelgate.run.sources import source_files


@pytest.mark.parametrize("in_git", [False, True])
def test_what_counts_as_the_projects_source(tmp_path, in_git):
    project = SampleProject(tmp_path / "project", "")
    kept = ["pkg/secrets.py", "pkg/données é.bin", "../library/helper.py"]
    left = [
        ".env.local",
        "deploy.pem",
        "secrets.yaml",
        ".ssh/config",
        "e/pyvenv.cfg",
        "e/a.py",
        "out/run.json",
        "../x.py",
    ]
    for name in kept + left:
        project.write(name, "")
    if in_git:
        project.commit()
    files = source_files(Tree(str(project.root), ("../library", ".")))
    assert {(project.root / name).resolve() for name in kept + left} & set(files) == {
        (project.root / name).resolve() for name in kept
    }
