"""Coverage, `explore` and `mutate`, through the real commands."""

import json
import shlex

import pytest
from support.browsing import opened
from support.paths import SAMPLES
from support.projects import SampleProject, sample_entry

LINES = (SAMPLES / "hidden.py").read_text().splitlines()
# Without this promise, `explore` would also find that the samples' offsets overflow.
BELOW_32_BITS = "max_elements = 1_000_000\n"


def line_of(text):
    [number] = [number for number, line in enumerate(LINES, 1) if text in line]
    return number


def hidden(name, cases="{ shape = [2, 32] }"):
    return sample_entry(name, name, module="hidden", reference="reference", correctness=f"cases = [{cases}]")


@pytest.fixture(scope="module")
def covered(tmp_path_factory):
    return SampleProject(tmp_path_factory.mktemp("coverage"), hidden("sound")).kernelgate(
        "correctness", "--quick", "--coverage", "--workers", "0"
    )


def test_coverage_names_what_no_case_reached(covered):
    missed = {line["number"]: line["missed"] for line in covered.run["coverage"]["hidden.py"] if "missed" in line}
    assert missed == {
        line_of("for first in"): ["second turn"],
        line_of("x = tl.load"): ["mask false"],
        line_of("if MODE =="): ["true"],
        line_of("total = -total"): ["line"],
        line_of("def _spare"): ["launch"],
        line_of("tl.store(x_ptr, 0.0)"): ["line"],
        line_of("if x.shape[1] == 3"): ["true"],
        line_of("raise ValueError"): ["line"],
        line_of("if len(x) =="): ["true"],
        line_of("_spare[(1,)]"): ["line"],
    }


def test_coverage_is_written_as_lcov(covered):
    records = (covered.out / "coverage.info").read_text().splitlines()
    assert (records[1], records[-1]) == ("SF:hidden.py", "end_of_record")
    branch = line_of("if MODE ==")
    assert {f"DA:{branch},1", f"BRDA:{branch},0,1,0", f"BRDA:{branch},0,2,1", f"DA:{branch + 1},0"} <= set(records)


def test_the_report_shows_each_gap_beside_its_line(covered):
    with opened(covered.out / "report.html") as page:
        row = page.locator("#coverage tr.gap", has_text="for first in range(0, cols, BLOCK):")
        assert "the loop never turned twice" in row.inner_text()


@pytest.fixture(scope="module")
def explored(tmp_path_factory):
    manifest = (
        "# Keep me\n" + BELOW_32_BITS + "".join(map(hidden, ("sound", "forgets_earlier_turns", "ignores_its_mode")))
    )
    project = SampleProject(tmp_path_factory.mktemp("explore"), manifest)
    return project, manifest, project.kernelgate("explore", "--budget", "4", "--write", "--workers", "2")


def failures(finished, op):
    return [each for each in finished.results(op) if each["verdict"] == "failed"]


def test_explore_finds_sizes_and_options_and_takes_a_refusal_for_no_fault(explored):
    _, _, finished = explored
    assert (finished.code, failures(finished, "sound")) == (1, [])
    assert failures(finished, "forgets_earlier_turns")[0]["params"]["shape"][1] > 32
    assert [each["params"] for each in failures(finished, "ignores_its_mode")] == [
        {"shape": [2, 32], "mode": "negated"}
    ]


def test_explore_forces_each_autotune_config_on_sizes_that_reach_no_new_code(tmp_path):
    manifest = BELOW_32_BITS + sample_entry(
        "negate", "negate", module="fixed_grid", reference="reference", correctness="cases = [{ n = 8 }]"
    )
    [failure] = failures(
        SampleProject(tmp_path, manifest).kernelgate("explore", "--budget", "1", "--workers", "0"), "negate"
    )
    assert (failure["params"], [each["check"] for each in failure["findings"] if each["verdict"] == "failed"]) == (
        {"n": 17},
        ["autotune"],
    )


FIRST_FEW = """
import torch

def first(x, k): return torch.cat([x, x.new_zeros(k)])[:k]
def one_too_few(x, k): return x[: min(k, len(x) - 1)]
def reference(x, k): return x[:k].clone()
def inputs(n, k, device): return {"x": torch.randn(n, device=device), "k": k}
"""


def test_asking_for_more_than_there_is_is_no_fault_where_the_reference_only_clips(tmp_path):
    table = {"module": "few", "reference": "reference", "correctness": "cases = [{ n = 8, k = 2 }]"}
    project = SampleProject(
        tmp_path, sample_entry("first", "first", **table) + sample_entry("short", "one_too_few", **table)
    )
    project.write("few.py", FIRST_FEW)
    finished = project.kernelgate("explore", "--quick", "--budget", "2", "--workers", "0")
    assert (failures(finished, "first"), bool(failures(finished, "short"))) == ([], True)


WRONG_ARGUMENT = """
import torch

def sized_by_k(x, k): return x.new_ones(k)
def reference(x, k): return torch.ones_like(x)
def inputs(n, k, device):
    assert n == 8 and k >= n - 1
    return {"x": torch.randn(n, device=device), "k": k}
"""


def test_too_many_elements_are_a_fault_where_the_kernel_takes_its_size_from_the_wrong_argument(tmp_path):
    table = {"module": "sized", "reference": "reference", "correctness": "cases = [{ n = 8, k = 8 }]"}
    project = SampleProject(tmp_path, sample_entry("sized", "sized_by_k", **table))
    project.write("sized.py", WRONG_ARGUMENT)
    finished = project.kernelgate("explore", "--quick", "--budget", "2", "--workers", "0")
    [failure] = failures(finished, "sized")
    assert failure["findings"][0]["shapes"] == [[failure["params"]["k"]], [8]]


def test_write_adds_the_failures_and_the_cases_that_reach_new_code(explored):
    project, manifest, _ = explored
    assert (project.root / "suites/manifest.toml").read_text().startswith(manifest)
    again = project.kernelgate("correctness", "--quick", "--coverage", "--workers", "0")
    assert {each["op"] for each in again.run["results"] if each["verdict"] == "failed"} == {
        "forgets_earlier_turns",
        "ignores_its_mode",
    }
    gaps = {line["number"] for line in again.run["coverage"]["hidden.py"] if "missed" in line}
    assert not gaps & {line_of("for first in"), line_of("x = tl.load"), line_of("total = -total")}


def test_a_found_failure_can_be_repeated_without_being_written(explored, tmp_path):
    _, manifest, finished = explored
    [failure] = failures(finished, "ignores_its_mode")
    again = SampleProject(tmp_path, manifest).kernelgate(
        *shlex.split(failure["repeat"])[1:], "--workers", "0", "--quick"
    )
    assert [(each["id"], each["verdict"]) for each in again.run["results"]] == [(failure["id"], "failed")]


@pytest.fixture(scope="module")
def mutated(tmp_path_factory):
    project = SampleProject(
        tmp_path_factory.mktemp("mutate"), hidden("sound", "{ shape = [1, 32] }, { shape = [2, 40] }")
    )
    project.commit()
    finished = project.kernelgate("mutate", "--min-score", "0.99", "--workers", "2")
    return project, finished, json.loads((finished.out / "mutants.json").read_text())


@pytest.mark.parametrize(
    ("line", "change", "outcome"),
    [
        ("x = tl.load", "at < cols → at <= cols", "killed"),
        ("x = tl.load", "at < cols → (at < cols) | True", "killed"),
        ("x = tl.load", "tl.program_id(0) * cols → tl.program_id(0)", "killed"),
        ("for first in", "cols → cols - BLOCK", "killed"),
        ("unused =", "cols + 1 → cols - 1", "equivalent"),
        ("total = -total", "-total → total", "survived"),
    ],
)
def test_each_mutant_has_its_line_and_outcome(mutated, line, change, outcome):
    [found] = [each for each in mutated[2]["mutants"] if (each["line"], each["change"]) == (line_of(line), change)]
    assert (found["op"], found["file"], found["outcome"]) == ("sound", "hidden.py", outcome)


def test_mutate_lists_survivors_names_enough_cases_and_leaves_the_files_alone(mutated):
    project, finished, stored = mutated
    assert (finished.code, stored["format"], stored["enough_cases"]) == (1, 1, {"sound": ["sound/shape:[2x40]"]})
    assert (
        f"Survived at hidden.py:{line_of('total = -total')}, _sums: -total → total (no case reaches it)"
        in finished.stdout
    )
    assert project.git("status", "--porcelain") == ""


def test_with_a_base_only_changed_lines_are_mutated(mutated):
    project = mutated[0]
    project.edit("hidden.py", "at = first + tl.arange(0, BLOCK)", "at = tl.arange(0, BLOCK) + first")
    finished = project.kernelgate("mutate", "--base", "main", "--min-score", "1", "--workers", "0")
    mutants = json.loads((finished.out / "mutants.json").read_text())["mutants"]
    assert (finished.code, {each["line"] for each in mutants}) == (0, {line_of("at = first +")})


@pytest.mark.parametrize(
    ("changed", "outcome", "code"), [("cols + 2", "equivalent", 0), ("tl.arange(0, BLOCK // 2 + 16)", "invalid", 3)]
)
def test_changed_lines_that_give_no_score_pass_only_if_their_mutants_were_judged(tmp_path, changed, outcome, code):
    project = SampleProject(tmp_path, hidden("sound"))
    project.commit()
    project.edit("hidden.py", "cols + 1", changed)
    finished = project.kernelgate("mutate", "--base", "main", "--quick", "--workers", "0")
    finished.assert_outcome(code, gap="no_score" if code else None)
    assert f"There is no score (1 {outcome})." in finished.stdout


def test_mutate_is_undecided_where_there_is_nothing_to_mutate(tmp_path):
    finished = SampleProject(tmp_path, sample_entry("a", "double")).kernelgate("mutate", "--workers", "0")
    finished.assert_outcome(3, gap="no_score")
    assert "no mutant to judge" in finished.run["reasons"][0]


def test_survivors_are_tried_again_alone_and_any_operators_case_may_kill_them(mutated, tmp_path):
    manifest = hidden("sound") + hidden("negating", '{ shape = [2, 40], mode = "negated" }')
    project = SampleProject(tmp_path, manifest.replace("hidden:negating", "hidden:sound"))
    finished = project.kernelgate("mutate", "--survivors", str(mutated[1].out / "mutants.json"), "--workers", "0")
    mutants = json.loads((finished.out / "mutants.json").read_text())["mutants"]
    assert [(each["change"], each["op"], each["outcome"]) for each in mutants] == [
        (each["change"], "negating", "killed") for each in mutated[2]["mutants"] if each["outcome"] == "survived"
    ]


def test_a_listed_mutant_is_equivalent_only_if_a_case_reaches_it_and_none_kills_it(tmp_path):
    project = SampleProject(tmp_path, hidden("sound"))
    listed = ["_sums: at < cols -> at <= cols", "_sums: -total → total", "_sums: cols → cols - BLOCK"]
    project.write("suites/equivalent-mutants.toml", f'[[equivalent]]\nreason = "Whole tiles"\nmutants = {listed}')
    finished = project.kernelgate("mutate", "--quick", "--workers", "0")
    mutants = {each["change"]: each for each in json.loads((finished.out / "mutants.json").read_text())["mutants"]}
    assert mutants["at < cols → at <= cols"]["excuse"] == "Whole tiles"
    assert [mutants[it]["outcome"] for it in ("at < cols → at <= cols", "-total → total")] == ["equivalent", "survived"]
    assert "lists a mutant that a case kills: _sums: cols → cols - BLOCK" in finished.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[equivalent]]\nmutants = []", "equivalent[0].reason: this key is required"),
        ('[[equivalent]]\nreason = " "\nmutants = []', "equivalent[0].reason: expected why"),
        ("equivalent = [", "not valid TOML"),
    ],
)
def test_a_bad_list_of_equivalent_mutants_is_refused(tmp_path, text, cause):
    project = SampleProject(tmp_path, hidden("sound"))
    project.write("suites/equivalent-mutants.toml", text)
    finished = project.kernelgate("mutate")
    assert (finished.code, cause in finished.stderr) == (2, True)


ENDLESS = """
import torch, triton, triton.language as tl

@triton.jit
def _count(out_ptr, to):
    count = 0
    step = to - 2
    while count != to:
        count += step
    tl.store(out_ptr, count)

def count(x):
    out = torch.empty(1, dtype=torch.int32, device=x.device)
    _count[(1,)](out, len(x))
    return out

def reference(x): return torch.tensor([len(x)], dtype=torch.int32, device=x.device)
def inputs(n, device): return {"x": torch.ones(n, device=device)}
"""


def test_a_mutant_that_loops_for_ever_is_killed_long_before_the_timeout(tmp_path):
    manifest = """
    [ops.count]
    kernel = "endless:count"
    reference = "endless:reference"
    inputs = "endless:inputs"
    correctness = [{ grid = { n = 3 } }]
    """
    project = SampleProject(tmp_path, manifest)
    project.write("endless.py", ENDLESS)
    finished = project.kernelgate("mutate", "--quick", "--workers", "2")
    mutants = json.loads((finished.out / "mutants.json").read_text())["mutants"]
    assert {each["change"]: each["outcome"] for each in mutants}["to - 2 → to + 2"] == "killed"
    assert finished.run["seconds"] < 120
