"""Which edits of a manifest weaken the gate, without running anything."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.backends import device_kinds as devices
from kernelgate.gate.revisions import Revisions
from kernelgate.gate.weakening import find_manifest_weakenings
from kernelgate.manifest import project as projects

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
        ("#op", 'targets = "gfx942"', []),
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


@pytest.mark.parametrize(
    ("top", "on_operator", "kinds"),
    [
        ('["sm_89"]', "", ["checks"]),
        ('["gfx942", "sm_89", "sm_75"]', "", []),
        ('["sm_89", "gfx942"]', "targets = []", ["checks", "checks"]),
        ("[]", 'targets = ["sm_89", "gfx942"]', []),
    ],
)
def test_each_target_that_an_operator_loses_weakens_the_gate(tmp_path, top, on_operator, kinds):
    after = f"targets = {top}\n{MANIFEST.replace('#op', on_operator)}"
    assert weakenings(tmp_path, f'targets = ["sm_89", "gfx942"]\n{MANIFEST}', after) == kinds


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ("max_elements = 1000", "max_elements = 999", ["checks"]),
        ("max_elements = 1000", "", ["checks"]),
        ("max_elements = 1000", "max_elements = 1001", []),
        ("", "max_elements = 1000", []),
    ],
)
def test_a_smaller_promise_of_size_weakens_the_gate(tmp_path, before, after, kinds):
    assert weakenings(tmp_path, f"{before}\n{MANIFEST}", MANIFEST.replace("#op", after)) == kinds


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
