"""`kernelgate correctness` on sound and faulty kernels."""

import shlex
import subprocess
import xml.etree.ElementTree as ElementTree

import pytest
from support.commands import COMMAND, environment, needs_gpu
from support.projects import SampleProject, sample_entry

KERNEL_FAULTS = ["wrong", "raises", "crashes", "exits", "hangs"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    entries = [sample_entry(name, name) for name in [*KERNEL_FAULTS, "needs_libdevice"]]
    entries += [
        sample_entry("bad_reference", "sound", reference="raises"),
        sample_entry("crashing_reference", "sound", reference="crashes"),
        sample_entry("bad_inputs", "sound", inputs="broken_inputs"),
        sample_entry("narrow_reference", "sound", reference="narrows"),
        sample_entry("strict_reference", "sound", reference="only_float32"),
        sample_entry("big_gpu", "sound", more="requires = { memory_gb = 4000 }"),
        sample_entry(
            "sound", "sound", correctness='grid = { n = [1, 100], dtype = ["float32", "float16", "bfloat16"] }'
        ),
    ]
    return SampleProject(tmp_path_factory.mktemp("a projéct"), "".join(entries))


@pytest.fixture(scope="module")
def finished(project):
    return project.kernelgate("correctness", "--timeout", "8", "--workers", "2", "-v")


def test_each_fault_fails_its_own_case_and_the_rest_still_run(finished):
    assert (finished.code, finished.run["verdict"]) == (1, "fail")
    assert [each["op"] for each in finished.run["results"] if each["verdict"] == "failed"] == KERNEL_FAULTS
    for name in KERNEL_FAULTS:
        assert f"failed {name}/n:100" in finished.stdout
    assert [each["verdict"] for each in finished.results("sound")] == ["passed"] * 6


def test_a_wrong_result_says_what_where_and_by_how_much(finished):
    message = finished.result("wrong")["message"]
    for part in ("output is off in 3 of 100 elements", "within [97:100]", "worst at [9", "got 7, expected", "limit"):
        assert part in message


def test_a_crash_and_a_hang_name_the_line(finished):
    crash, hang = finished.result("crashes"), finished.result("hangs")
    assert "SIGSEGV" in crash["message"]
    assert 'File "doubling.py"' in crash["message"]
    assert "last words" in crash["output"]
    assert "timed out after 8 s" in hang["message"]
    assert "in hangs" in hang["message"]


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("bad_reference", "the reference raised RuntimeError"),
        ("crashing_reference", "the reference crashed"),
        ("bad_inputs", "the input maker raised KeyError"),
    ],
)
def test_a_fault_outside_the_kernel_is_an_error(finished, op, words):
    assert finished.result(op)["verdict"] == "error"
    assert words in finished.result(op)["message"]


def test_what_cannot_run_here_is_skipped_with_the_reason(finished):
    for op, reason in (("needs_libdevice", "libdevice.j0"), ("big_gpu", "4000 GB")):
        assert finished.result(op)["verdict"] == "skipped"
        assert reason in finished.result(op)["message"]


def test_a_reference_may_cast_inside_and_is_reported_only_if_it_refuses_float64(finished):
    assert (finished.result("narrow_reference")["verdict"], finished.result("narrow_reference").get("message")) == (
        "passed",
        "",
    )
    assert "the truth is only as exact as float32" in finished.result("strict_reference")["message"]


def test_junit_agrees_with_run_json(finished):
    tags = {"failed": ["failure"], "error": ["error"], "skipped": ["skipped"], "passed": []}
    in_junit = {
        case.get("name"): [child.tag for child in case if not child.tag.startswith("system")]
        for case in ElementTree.parse(finished.out / "junit.xml").iter("testcase")
    }
    assert in_junit.pop("run") == ["error"]  # no case of needs_libdevice could be judged
    assert in_junit == {each["id"]: tags[each["verdict"]] for each in finished.run["results"]}


def test_piped_output_is_plain_and_ends_with_the_report(finished):
    assert "\x1b" not in finished.stdout
    assert "[bold]no[/bold]" in finished.stdout
    assert finished.stdout.splitlines()[-1] == f"Report: {finished.out / 'report.html'}"
    assert finished.stderr == ""
    assert {path.name for path in finished.out.iterdir()} == {"run.json", "report.html", "summary.md", "junit.xml"}


def test_the_repeat_command_opens_a_debugger_on_the_same_failure(project, finished):
    failure = finished.result("wrong")
    arguments = shlex.split(failure["repeat"])[1:]
    again = project.kernelgate(*arguments, "--workers", "0", "--pdb", stdin="p trial.actual['output'][-1]\nc\n")
    assert again.code == 1
    assert "tensor(7.)" in again.stdout
    assert [each["message"] for each in again.run["results"]] == [failure["message"]]


def test_an_interrupted_run_keeps_its_results_and_is_not_a_pass(tmp_path):
    project = SampleProject(tmp_path, sample_entry("sound", "sound") + sample_entry("late", "interrupts"))
    finished = project.kernelgate("correctness", "--workers", "0", "--quick")
    assert (finished.code, finished.run["verdict"], finished.result("sound")["verdict"]) == (130, "undecided", "passed")
    assert finished.run["reasons"] == ["the run broke off after 1 of 2 cases", "a partial run, with --check accuracy"]


def test_exit_first_then_last_failed(tmp_path):
    project = SampleProject(
        tmp_path, sample_entry("sound", "sound") + sample_entry("wrong", "wrong") + sample_entry("late", "sound")
    )
    first = project.kernelgate("correctness", "--workers", "0", "-x")
    assert [each["op"] for each in first.run["results"]] == ["sound", "wrong"]
    second = project.kernelgate("correctness", "--workers", "0", "--lf")
    assert (second.code, [each["op"] for each in second.run["results"]]) == (1, ["wrong"])


@pytest.mark.parametrize(("keyword", "reason"), [("bad_inputs", "could not be checked"), ("big_gpu", "was skipped")])
def test_nothing_checked_is_undecided(project, keyword, reason):
    finished = project.kernelgate("correctness", "--workers", "0", "-k", keyword)
    assert (finished.code, finished.run["verdict"]) == (3, "undecided")
    assert reason in finished.run["reasons"][0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--op", "soud"], "Did you mean 'sound'?"),
        (["--case", "wrong/n:10"], "Did you mean 'wrong/n:100'?"),
        (["-k", "nothing"], "matches no id"),
        (["-k", "a and"], "Wrong expression"),
        (["--workers", "-1"], "expected a whole number"),
        (["--timeout", "nan"], "expected a number"),
        (["--pdb", "--workers", "2"], "--workers 0"),
        (["--address", "nonsense"], "expected HOST:PORT"),
        (["--set", "n"], "expected KEY=VALUE"),
        (["--manifest", "absent.toml"], "no such manifest"),
    ],
)
def test_bad_arguments_get_a_message(project, arguments, words):
    finished = project.kernelgate("correctness", *arguments)
    assert finished.code == 2
    assert words in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (sample_entry("a", "sonud"), ["ops.a.kernel", "Did you mean 'sound'?"]),
        (sample_entry("a", "sound", correctness="grid = { n = 1, dtyp = 1 }"), ["'dtyp'", "Did you mean 'dtype'?"]),
    ],
)
def test_a_manifest_mistake_that_only_a_worker_can_see(tmp_path, entry, words):
    finished = SampleProject(tmp_path, entry).kernelgate("correctness", "--workers", "0")
    assert finished.code == 2
    assert all(each in finished.stderr for each in ["manifest.toml", *words])


def test_plain_pytest_collects_the_same_cases(tmp_path):
    project = SampleProject(tmp_path, sample_entry("sound", "sound") + sample_entry("wrong", "wrong"))
    project.write(
        "suites/test_all.py",
        """
        from kernelgate.testing import correctness_tests, perf_tests

        test_correctness, test_perf = correctness_tests(__file__), perf_tests(__file__)
        """,
    )
    variables = environment(PYTEST_XDIST_WORKER="")
    done = subprocess.run([COMMAND[0], "-m", "pytest"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "1 failed, 3 passed" in done.stdout
    assert "FAILED suites/test_all.py::test_correctness[wrong/n:100]" in done.stdout
    assert "benchmark 'sound forward'" in done.stdout


@needs_gpu
def test_the_sanitizer_sees_a_read_whose_value_is_thrown_away(tmp_path):
    project = SampleProject(tmp_path, sample_entry("stray", "reads_too_far") + sample_entry("sound", "sound"))
    finished = project.kernelgate("correctness", "--sanitize", "--quick", "--workers", "1", device="cuda")
    assert "invalid memory access: Invalid __global__ read" in finished.result("stray")["message"]
    assert finished.result("sound")["findings"][-1] == {"check": "sanitizer", "verdict": "passed"}


@needs_gpu
def test_a_poisoned_context_fails_only_its_own_case(tmp_path):
    project = SampleProject(tmp_path, sample_entry("poisons", "poisons_its_context") + sample_entry("after", "double"))
    finished = project.kernelgate("correctness", "--workers", "1", device="cuda")
    assert [each["verdict"] for each in finished.run["results"]] == ["failed", "passed"]
    assert "illegal memory access" in finished.result("poisons")["message"]
