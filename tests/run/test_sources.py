"""Which files count as a project's source."""

import pytest
from support.projects import SampleProject

from kernelgate.records.tree import Tree
from kernelgate.run.sources import source_files, split_for_sending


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


def test_only_tracked_files_source_code_and_shipped_files_leave_the_machine(tmp_path):
    project = SampleProject(tmp_path, "")
    project.write("table.bin", "")
    project.commit()
    for name in ("new.py", "csrc/new.cu", "weights/a.pt", "hf_token", ".pgpass", "service-account.json"):
        project.write(name, "")
    (tmp_path / "token.py").symlink_to("hf_token")
    tree, ship = Tree(str(tmp_path), ()), ["weights/*"]
    sent, withheld = split_for_sending(tree, ship, source_files(tree, ship))
    assert {"table.bin", "new.py", "new.cu", "a.pt"} <= {path.name for path in sent}
    assert [path.name for path in withheld] == [".pgpass", "hf_token", "service-account.json", "token.py"]
