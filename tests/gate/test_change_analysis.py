"""What a change's files and manifest do, without running anything."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.paths import REPOSITORY

from kernelgate.backends import device_kinds as devices
from kernelgate.gate.files import Role, classify_files
from kernelgate.gate.revisions import Revisions
from kernelgate.gate.weakening import find_manifest_weakenings
from kernelgate.manifest import project as projects
from kernelgate.run import edits
from kernelgate.run.edits import PythonFileEdit


@pytest.mark.parametrize(
    ("name", "before", "after", "role"),
    [
        (
            "pyproject.toml",
            '[project]\ndependencies = ["triton"]',
            '[project]\ndependencies = ["triton==3.7"]',
            Role.PINS,
        ),
        ("pyproject.toml", '[project]\nversion = "1"', '[project]\nversion = "2"', Role.PROSE),
        ("pyproject.toml", "[tool.cmake]\nflags = '-O2'", "[tool.cmake]\nflags = '-O3'", Role.OTHER),
        ("setup.py", "setup(sources=['a.cu'])", "setup(sources=['a.cu', 'b.cu'])", Role.BUILD_INPUT),
        ("setup.cfg", "[flake8]\nignore = A", "[flake8]\nignore = B", Role.OTHER),
        ("requirements/gpu.txt", "triton==3.6", "triton==3.7", Role.PINS),
        ("requirements.txt", "triton==3.6", "\ufeff# Why\r\ntriton==3.6  # so\r\n", Role.PROSE),
        ("uv.lock", "a", "b", Role.PINS),
        ("docs/Gemfile.lock", "a", "b", Role.PROSE),
        ("Cargo.lock", "a", "b", Role.BUILD_INPUT),
        ("LICENSE-MIT", "a", "b", Role.PROSE),
        ("mine/license_plate.py", "", "a = 1", Role.PYTHON),
        ("mine/notice.json", "1", "2", Role.OTHER),
        ("data/picture.png", "a", "b", Role.OTHER),
        ("csrc/a.cuh", "a", "b", Role.NATIVE_SOURCE),
    ],
)
def test_the_role_of_a_changed_file(tmp_path, name, before, after, role):
    for side, text in (("base", before), ("head", after)):
        (tmp_path / side / name).parent.mkdir(parents=True)
        (tmp_path / side / name).write_text(text)
    assert classify_files([name], tmp_path / "head", tmp_path / "base", tmp_path / "head", tmp_path) == {name: role}


SOURCE = """import triton
SIZE = 8
@triton.autotune([SIZE])
def first(x):
    if x:
        x += 1
        x += 2
    def inner(): return 1
class Second:
    def method(self): return 2
"""
IN_THE_KERNEL, IN_THE_MODULE = (
    PythonFileEdit(function_lines=frozenset(range(3, 9))),
    PythonFileEdit(changes_module=True),
)


@pytest.mark.parametrize(
    ("old", "new", "edit"),
    [
        ("SIZE = 8", "SIZE = (8)  # why", PythonFileEdit()),
        ("x += 1", "x += 3", IN_THE_KERNEL),
        ("        x += 2", "    x += 2", IN_THE_KERNEL),
        ("return 1", "return 3", IN_THE_KERNEL),
        ("[SIZE]", "[SIZE, triton.Config(4)]", IN_THE_KERNEL),
        ("first(x)", "first(x, y)", IN_THE_KERNEL),
        ("return 2", "return 3", PythonFileEdit(function_lines=frozenset({10}))),
        ("[SIZE]", "configs()", IN_THE_MODULE),
        ("@triton.autotune", "@register", IN_THE_MODULE),
        ("method(self)", "method(self, x=1)", IN_THE_MODULE),
        ("return 2", "'Says two.'; return 2", IN_THE_MODULE),
        ("def method", "def other", IN_THE_MODULE),
        ("SIZE = 8", "SIZE = 9", IN_THE_MODULE),
        ("Second:", "Second(dict):", IN_THE_MODULE),
        ("SIZE = 8", "SIZE = (", IN_THE_MODULE),
    ],
)
def test_what_an_edit_alters(old, new, edit):
    assert edits.compare_versions(SOURCE.encode(), SOURCE.replace(old, new).encode()) == edit


def test_moving_every_line_of_real_files_alters_nothing():
    for path in (REPOSITORY / "kernels").rglob("*.py"):
        edit = edits.compare_versions(path.read_bytes(), b"# A comment\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
        assert edit.is_cosmetic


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
        ("#op", 'requires = { triton = ">=3.7" }', ["cases"]),
        ("#op", 'contiguous = ["x"]', ["checks"]),
        ("#op", "contiguous = true", ["checks"]),
        ("#op", "contiguous = false", []),
        ("#op", 'batch_invariant = "x"', []),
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
        ("{ n = ", "{ size = ", []),
        ('"r:f"', '"k:f"', ["checks"]),
        ('"Old"', '"Reworded"', []),
        ('"k:f"', '"k:faster"', []),
    ],
)
def test_what_weakens_the_gate(tmp_path, old, new, kinds):
    assert weakenings(tmp_path, MANIFEST, MANIFEST.replace(old, new)) == kinds


def weakenings(folder, before, after):
    def cases(text):
        (folder / "m.toml").write_text(text)
        return projects.load(folder, folder / "m.toml", devices()).cases

    revisions = Revisions(cases(before), cases(after))
    return [
        each.kind
        for each in find_manifest_weakenings(
            "a", revisions.base["a"], revisions.head["a"], revisions.renamed_axes["a"], {}
        )
    ]


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ('capability = ">=9.0", memory_gb = 40', 'capability = ">=8.0"', []),
        ("memory_gb = 8", "memory_gb = 9", ["cases"]),
    ],
)
def test_only_a_stricter_requirement_weakens(tmp_path, before, after, kinds):
    assert weakenings(tmp_path, *(MANIFEST.replace("#op", f"requires = {{ {it} }}") for it in (before, after))) == kinds


def some_of(*lines):
    return st.lists(st.sampled_from(lines), unique_by=lambda line: line.split()[0]).map("\n".join)


SETTINGS = (
    'devices = "cpu"',
    'devices = "cuda"',
    'tier = "nightly"',
    "requires = { memory_gb = 8 }",
    'grad_output = "ones"',
)
GRIDS = ("grid.n = 8", "grid.n = [1, 8]")
TABLES = st.one_of(
    st.builds(
        "[[ops.a.perf]]\n{}\n{}\n".format,
        st.sampled_from(GRIDS),
        some_of(*SETTINGS, "thresholds = { wall_time = 0.9 }"),
    ),
    st.builds(
        "[[ops.a.correctness]]\n{}\n{}\n".format,
        st.sampled_from([*GRIDS, "grid.n = { min = 1, max = 9 }"]),
        some_of(*SETTINGS),
    ),
)
EXCEPTIONS = some_of(
    'xfail = { reason = "R", devices = "cpu" }', 'loosen = { factor = 2, reason = "R" }', "tf32 = true"
)


@given(st.lists(TABLES, max_size=4), EXCEPTIONS)
def test_a_manifest_does_not_weaken_itself(tmp_path_factory, tables, exceptions):
    text = MANIFEST.replace("#op", exceptions).replace(
        "[[ops.a.correctness]]", "".join(tables) + "[[ops.a.correctness]]"
    )
    assert weakenings(tmp_path_factory.getbasetemp(), text, text) == []
