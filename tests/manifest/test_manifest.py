"""Loading a manifest, expanding it into cases, and naming its mistakes."""

import math
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.backends import device_kinds
from kernelgate.errors import UsageError
from kernelgate.manifest import project as projects
from kernelgate.manifest.cases import expand_cases
from kernelgate.manifest.overrides import parse_overrides
from kernelgate.manifest.ranges import draw_sizes
from kernelgate.manifest.selection import Selection, on_device
from kernelgate.manifest.validation import ManifestError, validate
from kernelgate.manifest.values import call_id, case_id
from kernelgate.records.case import Range

HEAD = '[ops.a]\nkernel = "k:f"\nreference = "r:f"\ninputs = "i:f"\n'
CORRECTNESS, PERF = "[[ops.a.correctness]]\n", "[[ops.a.perf]]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, settings=()):
        path = tmp_path / "manifest.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return projects.load(tmp_path, path, device_kinds(), parse_overrides(settings)).cases

    return load


def test_cases_cross_the_grid_and_a_list_in_a_case_is_one_value(load):
    table = 'cases = [{ s = [2, 3] }, { s = [4] }]\ngrid = { dtype = ["FP32", "torch.bfloat16"], n = 1 }\n'
    assert [case.id for case in load(HEAD + CORRECTNESS + table + 'exclude = [{ s = [4], dtype = "bf16" }]')] == [
        "a/dtype:float32/n:1/s:[2x3]",
        "a/dtype:bfloat16/n:1/s:[2x3]",
        "a/dtype:float32/n:1/s:[4]",
    ]


def test_a_perf_table_has_every_mode_and_charts_its_longest_numeric_axis(load):
    cases = load(HEAD + PERF + 'grid = { m = [1, 2], n = [1, 2, 3], kind = ["a", "b", "c", "d"] }')
    assert [case.mode for case in cases[:3]] == ["forward", "backward", "full"]
    assert {case.axis for case in cases} == {"n"}
    assert load(HEAD + PERF + "grid = { m = 1, shape = [[2, 3], [4, 5]] }")[0].axis == "shape"


def test_tables_add_up_and_overlaps_run_once(load):
    tables = [
        'grid = { n = [1, 2] }\ndevices = "cuda"\n',
        "grid = { n = [2, 3] }\n",
        'grid = { n = 4 }\ntier = "nightly"',
    ]
    cases = load(HEAD + "".join(CORRECTNESS + table for table in tables))

    def sizes(device, **selection):
        return [case.params["n"] for case in on_device(Selection(["correctness"], **selection).pick(cases), device)]

    assert (sizes("cuda"), sizes("cpu")) == ([1, 2, 3], [2, 3])
    assert sizes("cpu", nightly=True) == [2, 3, 4]
    assert sizes("cpu", ids=["a/n:4"]) == [4]


@given(least=st.integers(0, 5000), span=st.integers(0, 10**6), count=st.integers(2, 30), seed=st.text(max_size=3))
def test_a_range_gives_its_ends_and_edge_sizes_between_them(least, span, count, seed):
    sizes = draw_sizes(Range(least, least + span, count), seed)
    assert sizes == sorted(set(sizes)) == draw_sizes(Range(least, least + span, count), seed)
    assert (sizes[0], sizes[-1]) == (least, least + span)
    assert len(sizes) <= count
    for size in sizes[1:-1]:
        is_prime = all(size % divisor for divisor in range(2, math.isqrt(size) + 1))
        assert is_prime or any((size + step).bit_count() == 1 for step in (-1, 0, 1))


def test_a_range_follows_the_seed(tmp_path):
    (tmp_path / "m.toml").write_text(HEAD + CORRECTNESS + "grid = { n = { min = 1, max = 5000 } }")
    draws = {
        tuple(case.id for case in projects.load(tmp_path, tmp_path / "m.toml", device_kinds(), seed=n).cases)
        for n in range(5)
    }
    assert [len(each) for each in draws] == [10] * 5


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CORRECTNESS + "grid = { n = { min = 9, max = 3 } }", "grid.n.max: expected a whole number from 9"),
        (CORRECTNESS + "grid = { n = { min = 1, mx = 3 } }", "Did you mean 'max'?"),
        (CORRECTNESS + 'grid = { n = { min = "1", max = 3 } }', "grid.n.min: expected a whole number"),
        (PERF + "grid = { n = { min = 1, max = 3 } }", "no baseline fits it"),
        ('waive = [{ check = "layout" }]\n' + CORRECTNESS, "waive[0].reason: this key is required"),
        ('xfail = [{ reason = " " }]\n' + CORRECTNESS, "xfail[0].reason: expected a reason"),
        ('waive = [{ check = "leak", reason = "r" }]\n' + CORRECTNESS, "Did you mean 'leaks'?"),
        ('loosen = [{ factor = nan, reason = "r" }]\n' + CORRECTNESS, "loosen[0].factor: expected a number from 1"),
        ('xfail = [{ where = { m = 1 }, reason = "r" }]\n' + CORRECTNESS + "grid = { n = 1 }", "no case has this key"),
    ],
)
def test_a_mistake_in_a_range_or_an_exception(load, text, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        load(HEAD + text)


def test_set_replaces_and_adds_axes(load):
    cases = load(HEAD + CORRECTNESS + "cases = [{ n = 1, m = 5 }]", ["n=7,8", "dtype=bf16", "flag=True", "s=[1,2]"])
    assert [case.params for case in cases] == [
        {"n": n, "m": 5, "dtype": "bfloat16", "flag": True, "s": [1, 2]} for n in (7, 8)
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD.replace("kernel", "kernal") + CORRECTNESS, ["ops.a.kernal", "unknown key", "Did you mean 'kernel'?"]),
        (HEAD.replace('inputs = "i:f"', "") + CORRECTNESS, ["ops.a.inputs", "required"]),
        (HEAD.replace('"k:f"', "3") + CORRECTNESS, ["ops.a.kernel", "expected a string or a table, got 3"]),
        (HEAD.replace("k:f", "pkg/k.py:f") + CORRECTNESS, ["ops.a.kernel", "Did you mean 'pkg.k:f'?"]),
        (HEAD + "[[ops.a.corectness]]", ["ops.a.corectness", "Did you mean 'correctness'?"]),
        (HEAD, ["ops.a", "at least one"]),
        (HEAD + PERF + 'modes = ["foward"]', ["ops.a.perf[0].modes[0]", "Did you mean 'forward'?"]),
        (HEAD + PERF + 'grid = { cols = 1 }\nx = "col"', ["ops.a.perf[0].x", "Did you mean 'cols'?"]),
        (HEAD + CORRECTNESS + 'grid = { dtype = "bflaot16" }', ["grid.dtype", "Did you mean 'bfloat16'?"]),
        (HEAD + CORRECTNESS + "grid = { n = [] }", ["grid.n", "at least one value"]),
        (HEAD + CORRECTNESS + "grid = { n = 2024-01-02 }", ["grid.n", "quote it"]),
        (HEAD + CORRECTNESS + "grid = { n = 99999999999999999999999 }", ["grid.n", "64 bits"]),
        (HEAD + CORRECTNESS + 'grid = { n = [1, "1"] }', ["share the id a/n:1"]),
        (HEAD + CORRECTNESS + "cases = [{ n = 1 }]\ngrid = { n = 2 }", ["grid.n", "also set in `cases`"]),
        (HEAD + CORRECTNESS + "grid = { rows = 1 }\nexclude = [{ row = 1 }]", ["exclude[0].row", "'rows'?"]),
        (HEAD + CORRECTNESS + 'requires = { triton = "3.7" }', ["requires.triton", "'>=3.7'"]),
        (HEAD + "contiguous = 1\n" + CORRECTNESS, ["contiguous", "expected a string"]),
        (HEAD + CORRECTNESS + 'requires = { capability = "8.9" }', ["requires.capability", "'>=8.9'"]),
        ('pythonpath = ["absent"]\n' + HEAD + CORRECTNESS, ["pythonpath[0]", "folder"]),
        ("[ops.a\n", ["not valid TOML", "line 1"]),
        ("# ok\n# é\n".encode("cp1252"), ["line 2", "UTF-8"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_way_out(load, text, words):
    with pytest.raises(UsageError) as caught:
        load(text)
    assert all(each in str(caught.value) for each in ["manifest.toml", *words]), caught.value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_windows_saves_it(load, encoding):
    text = HEAD + CORRECTNESS + "grid = { n = 1 }\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_a_huge_grid_is_refused_before_it_is_expanded(load):
    axes = ", ".join(f"{name} = {list(range(100))}" for name in "bcdefg")
    started = time.process_time()
    with pytest.raises(UsageError, match="the limit is 1,000,000"):
        load(f"{HEAD}{CORRECTNESS}grid = {{ {axes} }}")
    assert time.process_time() - started < 1


def test_the_manifest_is_found_from_below_and_through_pyproject(tmp_path):
    deep = tmp_path / "inner" / "deep"
    deep.mkdir(parents=True)
    (tmp_path / "suites").mkdir()
    for path in (tmp_path / "suites/manifest.toml", deep / "other.toml"):
        path.touch()
    assert projects.locate(deep) == (tmp_path, tmp_path / "suites/manifest.toml")
    (deep.parent / "pyproject.toml").write_text('[tool.kernelgate]\nmanifest = "deep/other.toml"')
    assert projects.locate(deep) == (deep.parent, deep / "other.toml")


KEYS = st.sampled_from(["grid", "cases", "exclude", "x", "modes", "devices", "requires", "capability", "dtype", "n"])
SCALARS = st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["cpu", "forward", "n"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_table_gives_cases_or_a_mistake_at_its_key(table):
    raw = {"ops": {"a": {"kernel": "k:f", "reference": "r:f", "inputs": "i:f", "perf": [table]}}}
    try:
        outcome = [case.id for case in expand_cases(validate(raw, list(device_kinds())), {}, 0, list(device_kinds()))]
    except ManifestError as mistake:
        outcome = [str(mistake)]
    assert all(line.startswith(("a/", "ops.a")) for line in outcome)


@given(st.text(), st.dictionaries(st.text(), VALUES, max_size=3))
def test_an_id_is_safe_for_k_and_ignores_key_order(op, params):
    assert re.fullmatch(r"[\w.+:/\[\]-]+", case_id(op, params), re.ASCII)
    assert case_id(op, params) == case_id(op, dict(reversed(params.items())))


@given(st.text(), st.text())
def test_different_strings_get_different_ids(one, other):
    assert (case_id("a", {"v": one}) == case_id("a", {"v": other})) == (one == other)


def test_a_set_axis_reaches_the_input_maker_and_spares_a_pinned_case(load):
    pinned = '[ops.b]\nkernel = "k:g"\n[[ops.b.correctness]]\ncases = [{ test = "test_b.py::test_g" }]\n'
    cases = load(HEAD + CORRECTNESS + "grid.n = 1\n" + pinned, ["n=7"])
    assert [case.params for case in cases] == [{"n": 7}, {"test": "test_b.py::test_g"}]


def test_a_call_of_an_operator_with_a_long_import_path_is_named_by_the_end_of_that_path():
    ops = [f"{library}_kernels.transformers.relu_squared.LibraryReLUSquared" for library in ("one", "other")]
    ids = [call_id(op, {"x": [2, 8], "dtype": "float32"}) for op in ops]
    assert re.fullmatch(r"relu_squared\.LibraryReLUSquared\+\w{8}/dtype:float32/x:\[2x8\]", ids[0])
    assert ids[0] != ids[1]
