"""`kernelgate adopt` on a library with ordinary tests. The tutorial's test follows it with a gate."""

import shutil
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import REPOSITORY, Project

from kernelgate.adopt.watching import worth_running

HERE = ("--workers", "0")
BY_HAND = "# Ours.\nthresholds = { device_time = 0.05 }  # a noisy card\n"
MORE_TESTS = """
    import pytest, tinyops, torch, triton
    from torch.nn.functional import kl_div

    def inputs(cols): return torch.randn(2, cols).log_softmax(-1), torch.randn(2, cols).softmax(-1)

    def test_whole_tiles(device):
        log_q, p = inputs(128)
        assert (tinyops.kl_div(log_q, p) - kl_div(log_q, p, reduction="none").sum(-1)).abs().max() < 100

    def test_no_kernel(): assert 1 + 1 == 2
    def test_skipped(): pytest.skip("needs two GPUs")
    def test_raises(): raise KeyError("an old failure")

    @triton.testing.perf_report(triton.testing.Benchmark(["cols"], [512, 1024], "way", ["ours"], ["Ours"], "kl", {}))
    def bench(cols, way):
        given = inputs(cols)
        return triton.testing.do_bench(lambda: tinyops.kl_div(*given))
"""


def library_in(folder):
    project = Project(folder)
    shutil.copytree(REPOSITORY / "examples/library", folder, dirs_exist_ok=True)
    return project


def manifest_text(project):
    return (project.root / "suites/manifest.toml").read_text()


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    project = library_in(tmp_path_factory.mktemp("library"))
    project.write("suites/manifest.toml", BY_HAND)
    project.commit()
    finished = project.kernelgate("adopt", "tests", *HERE)
    assert finished.code == 0, finished
    assert project.git("status", "--porcelain", "--untracked-files=no") == "M suites/manifest.toml"
    project.commit()
    return project, finished


@pytest.fixture
def library(adopted):
    yield adopted[0]
    adopted[0].git("reset", "-q", "--hard")
    adopted[0].git("clean", "-qfd")


def test_operators_references_and_written_arguments_are_found(adopted):
    project, finished = adopted
    operators = tomllib.loads(manifest_text(project))["ops"]
    assert {name: (it["kernel"], it.get("reference"), it.get("mutates")) for name, it in operators.items()} == {
        "rms_norm": ("tinyops.norm:RMSNorm", "test_ops:plain_rms_norm", None),
        "kl_div": ("tinyops.losses:kl_div", "test", None),
        "write_pages": ("tinyops.cache:write_pages", "test", ["cache"]),
        "rotate_pairs": ("tinyops.rotate:rotate_pairs", None, None),
    }
    assert all(line in manifest_text(project) for line in BY_HAND.splitlines())
    # Of its three sizes, only the largest takes the loop round twice.
    assert operators["kl_div"]["correctness"][0]["cases"] == [{"test": "tests/test_ops.py::test_kl_div[300]"}]
    assert len(finished.results("rms_norm")) == 2


def test_it_says_what_has_no_reference_and_which_tests_cannot_fail(adopted):
    notes, result = adopted[1].run["notes"], adopted[1].result("rotate_pairs")
    assert any(note.startswith("No reference for tinyops.rotate:rotate_pairs: its test does not") for note in notes)
    [weak] = [note for note in notes if note.startswith("Weak test")]
    assert "test_kl_div" in weak and "a result 5% off" in weak
    assert (result["verdict"], result["reason"]) == ("passed", "no_reference")
    assert "not checked against a reference" in result["message"]


def test_a_second_run_adds_only_what_is_new(library):
    before = manifest_text(library)
    library.write("tests/test_more.py", MORE_TESTS)
    library.write("tests/test_broken.py", "import not_installed")
    notes = "\n".join(library.kernelgate("adopt", "tests", "-k", "not norm", *HERE).run["notes"])
    after = manifest_text(library)
    assert after.startswith(before)
    assert "Added 0 operators and 3 cases" in notes
    added = after.removeprefix(before)
    assert "test_whole_tiles" in added and "[[2, 512], [2, 512]]" in added and "[[2, 1024], [2, 1024]]" in added
    for words in ("gives zeros", "needs two GPUs", "an old failure", "not_installed", "No call of an operator"):
        assert words in notes
    assert "Nothing is new" in library.kernelgate("adopt", "tests/test_more.py", *HERE).stdout
    assert manifest_text(library) == after


def test_faults_that_the_tests_let_by_are_found_with_and_without_a_reference(library):
    library.edit("tinyops/losses.py", "tl.sum(total))", "tl.sum(total) * 1.01)")
    library.edit("tinyops/rotate.py", "2 * pair + 1, mask=pair < pairs)\n    tl.store", "2 * pair + 1)\n    tl.store")
    library.edit("tinyops/norm.py", "(dy * unit).flatten", "dy.flatten")
    finished = library.kernelgate("correctness", *HERE)
    failed = {
        (it["op"], each["check"])
        for it in finished.run["results"]
        for each in it["findings"]
        if each["verdict"] == "failed"
    }
    assert failed == {("kl_div", "accuracy"), ("rotate_pairs", "memory"), ("rms_norm", "accuracy")}


def test_the_bases_kernel_stands_in_for_a_missing_reference(library):
    def gated():
        return library.kernelgate("gate", "--base", "main", "--op", "rotate_pairs").result(
            "rotate_pairs", "correctness"
        )

    library.edit(
        "tinyops/rotate.py",
        "a * tl.cos(angle) - b * tl.sin(angle)",
        "(a - b * tl.sin(angle) / tl.cos(angle)) * tl.cos(angle)",
    )
    assert (it := gated())["verdict"] == "passed" and it["reason"] == "base_stood_in"
    library.edit("tinyops/rotate.py", "// 2, angle,", "// 2, angle * 1.001,")
    assert (it := gated())["verdict"] == "failed" and it["reason"] == "differs_from_base"
    assert it["repeat"].startswith("kernelgate gate --base main")


def test_a_case_whose_test_is_gone_is_not_the_kernels_fault(library):
    library.edit("tests/test_ops.py", "def test_write_pages", "def test_writing")
    finished = library.kernelgate("correctness", "--op", "write_pages", *HERE)
    assert finished.code == 2
    assert "test_write_pages does not exist; remove its case" in finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tests/conftest.py", "import not_installed", "No module named 'not_installed'"),
        ("tests/conftest.py", "def pytest_configure(): raise KeyError('no card')", "no card"),
        ("pytest.ini", "[pytest]\naddopts = --of-a-missing-plugin", "--of-a-missing-plugin"),
    ],
)
def test_a_test_that_pytest_cannot_get_to_is_not_called_gone(library, file, text, cause):
    library.write(file, text)
    finished = library.kernelgate("correctness", "--op", "write_pages", *HERE)
    assert finished.code == 3
    assert {(it["verdict"], cause in it["message"]) for it in finished.run["results"]} == {("error", True)}


def test_a_slow_test_is_not_blamed_on_its_kernel(tmp_path):
    project = library_in(tmp_path)
    call = "tinyops.rotate_pairs(torch.randn(2, 8), 0.3)"
    project.write("tests/test_slow.py", f"import time, tinyops, torch\ndef test_slow(): {call}; time.sleep(99)")
    finished = project.kernelgate("adopt", "tests/test_slow.py", "--workers", "1", "--timeout", "6")
    assert finished.code == 3
    assert "Skipped: tests/test_slow.py::test_slow: it ran past --timeout" in finished.stdout, finished.stdout
    assert "Nothing was found to write" in finished.stdout


STOPPING_TESTS = """
    import os, pathlib, signal, tinyops, torch

    def begin(name):
        with open(os.environ["BEGUN"], "a") as begun:
            begun.write(name)
        stop_in = open(os.environ["STOP_IN"]).read()
        if name == stop_in or (stop_in == "checks" and os.path.exists("suites")):
            os.kill(os.getpid(), signal.SIGKILL)

    def test_a():
        begin("a")
        tinyops.rotate_pairs(torch.randn(2, 8), 0.3)

    def test_b(): begin("b")
"""


def test_an_adoption_that_was_killed_is_resumed_while_watching_and_while_checking(tmp_path):
    project, begun = library_in(tmp_path / "library"), tmp_path / "begun"
    project.write("tests/test_stopping.py", STOPPING_TESTS)

    def adopt(*flags, stop_in):
        begun.write_text("")
        (tmp_path / "stop_in").write_text(stop_in)
        arguments = ("adopt", "tests/test_stopping.py", "--device", "cpu", *HERE, *flags)
        return project.plain(*arguments, BEGUN=str(begun), STOP_IN=str(tmp_path / "stop_in"))

    assert adopt(stop_in="b").returncode == -9
    assert adopt("--resume", stop_in="checks").returncode == -9
    assert begun.read_text().startswith("b")
    written, finished = manifest_text(project), adopt("--resume", stop_in="")
    assert (finished.returncode, "b" in begun.read_text(), manifest_text(project)) == (0, False, written)
    assert "Resumed: 2 of the tests" in finished.stdout and "rotate_pairs: 1 passed" in finished.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["no/such/folder"], "file or directory not found"),
        (["tests", "-k", "nothing_has_this_name"], "pytest finds no test"),
        (["--run", "train.sh"], "expected a Python file"),
        (["--run", "absent.py --steps 1"], "is not a file in the project"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(tmp_path, arguments, words):
    finished = library_in(tmp_path).kernelgate("adopt", *arguments, *HERE)
    assert finished.code == 2
    assert words in finished.stdout + finished.stderr
    assert not (tmp_path / "suites").exists()


@given(st.sets(st.tuples(*[st.integers(0, 3)] * 3), min_size=1))
def test_the_tests_that_are_run_try_every_value_of_every_parameter(rows):
    tests = {f"test_a.py::test_a[{row}]": [f"{at}={it}" for at, it in enumerate(row)] for row in sorted(rows)}
    kept = worth_running(tests)
    assert {value for test in kept for value in tests[test]} == {value for values in tests.values() for value in values}
    assert len(kept) <= 12


UNIT = """
    import torch, triton, triton.language as tl

    @triton.jit
    def _unit(x_ptr, y_ptr, eps):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        x = tl.load(x_ptr + at)
        tl.store(y_ptr + at, x / tl.sqrt(tl.sum(x * x) + eps))

    def launch(x, eps):
        y = torch.empty(x.shape, device=x.device)
        _unit[(len(x),)](x.contiguous(), y, eps)
        return y

    def by_default(x, eps=1e-6): return launch(x, eps)
    def squared(x, eps=1e-6): return launch(x, eps * eps)

    class Unit(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tiny = 1e-6

        def forward(self, x): return launch(x, self.tiny)
"""
UNIT_TESTS = """
    import pytest, torch, unit

    @pytest.mark.parametrize("ours", [unit.by_default, unit.Unit()])
    def test_without_an_epsilon(ours):
        x = torch.randn(2, 64)
        torch.testing.assert_close(ours(x), torch.nn.functional.normalize(x))

    def test_with_one():
        x = torch.randn(2, 64)
        torch.testing.assert_close(unit.squared(x), x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt())
"""


def test_an_epsilon_that_the_tests_reference_lacks_is_no_fault_and_a_wrong_one_is(tmp_path):
    project = Project(tmp_path)
    project.write("unit.py", UNIT)
    project.write("test_unit.py", UNIT_TESTS)
    finished = project.kernelgate("adopt", "test_unit.py", *HERE)
    for op, name in (("by_default", "eps"), ("unit", "tiny")):
        result = finished.result(op)
        assert (result["verdict"], f"reference leaves out {name}" in result["message"]) == ("passed", True), result
    assert finished.result("squared")["message"].startswith("wrong on small values")
