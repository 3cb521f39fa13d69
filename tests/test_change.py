"""What a change can affect, and whether it weakens the gate, without running anything."""

import pytest
from projects import REPOSITORY

from kernelgate.change.files import sort_files
from kernelgate.change.imports import Imports
from kernelgate.change.revisions import Revisions
from kernelgate.change.weakening import in_the_manifest
from kernelgate.manifest import project as projects

BUNDLED = projects.load(*projects.locate(REPOSITORY))
EVERY_OP = {case.operator.name for case in BUNDLED.cases}


@pytest.fixture(scope="module")
def revisions():
    """Shared, as following the imports takes seconds."""
    return Revisions(BUNDLED, BUNDLED, files=None)


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("kernels/prefill/kernel.py", {"prefill"}),
        ("kernels/hstu/silu.py", {"hstu", "delta_hstu"}),
        ("kernels/_packed/tiles.py", {"hstu", "delta_hstu", "prefill"}),
        ("refs/softmax.py", {"softmax", "softmax_module"}),
        ("docs/speed.md", set()),
        ("tests/test_store.py", set()),
        ("ci/baselines/cpu.host-clock.json", set()),
        ("kernels/_launch.py", EVERY_OP),
        ("kernels/__init__.py", EVERY_OP),
        ("kernels/tables.json", EVERY_OP),
        ("ci/requirements.txt", EVERY_OP),
        ("src/kernelgate/cli.py", EVERY_OP),
    ],
)
def test_which_bundled_operators_a_file_affects(revisions, file, affected):
    revisions.files = sort_files([file], REPOSITORY, REPOSITORY, BUNDLED.manifest, REPOSITORY / "ci/baselines")
    assert {op for op in EVERY_OP if revisions.can_affect(op)} == affected


@pytest.mark.parametrize(
    ("source", "reaches"),
    [
        ("import pkg.one", True),
        ("import pkg\npkg.first()", True),
        ("import pkg as p\nprint(p)", True),
        ("from pkg import *", True),
        ("from pkg import one", True),
        ("def f():\n    from pkg.one import first", True),
        ("from pkg import third", True),
        ("import importlib", True),
        ("def broken(", True),
        ("import pkg\npkg.second()", False),
        ("from pkg import second", False),
        ("import torch", False),
    ],
)
def test_imports_are_followed_by_name_and_doubt_counts(tmp_path, source, reaches):
    (tmp_path / "pkg").mkdir()
    modules = {
        "user": source,
        "pkg/__init__": "from .one import first\nfrom .two import second\nfrom .three import third",
        "pkg/one": "",
        "pkg/two": "",
        "pkg/three": "from . import one",
    }
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    files = sort_files(["pkg/one.py"], tmp_path, tmp_path, tmp_path / "m.toml", tmp_path / "b")
    assert bool(files.touching(Imports([tmp_path]).reach(["user:f"]))) == reaches


@pytest.mark.parametrize(
    ("text", "is_pin"), [('dependencies = ["triton==3.7"]', True), ('dependencies = ["triton"]\nname = "x"', False)]
)
def test_only_its_dependencies_make_pyproject_a_pin(tmp_path, text, is_pin):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/pyproject.toml").write_text('[project]\ndependencies = ["triton"]')
    (tmp_path / "pyproject.toml").write_text(f"[project]\n{text}")
    assert (
        bool(sort_files(["pyproject.toml"], tmp_path, tmp_path / "base", tmp_path / "m", tmp_path / "b").pins) == is_pin
    )


MANIFEST = """
[ops.a]
kernel = "k:f"
reference = "r:f"
inputs = "i:f"
waive = [{ check = "leaks", reason = "Old" }]
#op
[[ops.a.correctness]]
grid = { n = [1, 2] }
#correctness
[[ops.a.perf]]
grid = { n = 8 }
#perf
"""


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        ("[1, 2]", "[1]", ["cases"]),
        ("#correctness", "exclude = [{ n = 2 }]", ["cases"]),
        ("#correctness", 'devices = ["cpu"]', ["cases"]),
        ("#perf", 'modes = ["forward"]', ["cases"]),
        ("#perf", 'tier = "nightly"', ["cases"]),
        ("#op", 'requires = { capability = ">=99" }', ["cases"]),
        ("#perf", 'grad_output = "ones"', ["inputs"]),
        ("#op", "tf32 = true", ["checks"]),
        ("#op", 'destroys = ["x"]', ["checks"]),
        ("#op", 'comparer = "c:f"', ["checks"]),
        ("#op", 'xfail = [{ reason = "R" }]', ["checks"]),
        ("#op", 'loosen = [{ factor = 2, reason = "R" }]', ["checks"]),
        ('"leaks"', '"memory"', ["checks"]),
        ("#perf", "thresholds = { device_time = 0.04 }", ["thresholds"]),
        ("[ops.a]", "thresholds = { peak_memory = 0.5 }\n[ops.a]", ["thresholds"]),
        ("#op", "thresholds = { device_time = 0.02 }", []),
        ("[1, 2]", "[2, 1, 3]", []),
        ('"Old"', '"Reworded"', []),
        ('"k:f"', '"k:faster"', []),
    ],
)
def test_what_weakens_the_gate(tmp_path, old, new, kinds):
    def cases(text):
        (tmp_path / "m.toml").write_text(text)
        return projects.load(tmp_path, tmp_path / "m.toml").cases

    assert [each.kind for each in in_the_manifest("a", cases(MANIFEST), cases(MANIFEST.replace(old, new)))] == kinds
