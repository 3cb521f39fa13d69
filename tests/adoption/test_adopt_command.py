"""`kernelgate adopt` on a library with ordinary tests, and the other commands on what it has adopted."""

import json
import shutil
import tomllib

import pytest
from support.paths import REPOSITORY
from support.projects import SampleProject

from kernelgate.manifest.contracts import choose_operator_name

HERE = ("--workers", "0")
BY_HAND = "# Ours.\nthresholds = { device_time = 0.05 }  # a noisy card\n"
UNTESTED = "import triton, triton.language as tl\n@triton.jit\ndef _fill(x): tl.store(x, 1.0)\n"
BENCHMARK = """
    import pathlib, tinyops, torch
    from timing import measure

    if __name__ == "__main__":
        results = pathlib.Path(__file__).parent / "data" / "times.csv"
        results.parent.mkdir(exist_ok=True)
        for cols in (512, 1024):
            log_q, p = torch.randn(2, cols).log_softmax(-1), torch.randn(2, cols).softmax(-1)
            with open(results, "a") as file:
                print(cols, measure(lambda: tinyops.kl_div(log_q, p)), file=file)
        assert len(results.read_text().splitlines()) == 2
        torch.save(p, "last.pt")
"""
SWEEP = """
    import tinyops, torch, triton

    @triton.testing.perf_report(triton.testing.Benchmark(["rows"], [7], "way", ["ours"], ["Ours"], "rotation", {}))
    def bench(rows, way):
        x = torch.randn(rows, 64)
        return triton.testing.do_bench(lambda: tinyops.rotate_pairs(x, 0.5))
"""


def library_in(folder):
    project = SampleProject(folder)
    for sample in folder.glob("*.py"):
        sample.unlink()
    shutil.copytree(REPOSITORY / "examples/library", folder, dirs_exist_ok=True)
    return project


def manifest_text(project):
    return (project.root / "suites/manifest.toml").read_text()


def notes_of(finished):
    return "\n".join(finished.run["notes"])


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    project = library_in(tmp_path_factory.mktemp("library"))
    project.write("suites/manifest.toml", BY_HAND)
    project.write("tinyops/filling.py", UNTESTED)
    project.write("bench/losses.py", BENCHMARK)
    project.write("bench/rotation.py", SWEEP)
    project.write("bench/timing.py", "from triton.testing import do_bench\ndef measure(call): return do_bench(call)")
    project.commit()
    finished = project.kernelgate("adopt", "tests", *HERE)
    assert finished.code == 0, finished
    assert project.git("status", "--porcelain") == "M suites/manifest.toml"
    project.commit()
    return project, finished


@pytest.fixture
def library(adopted):
    yield adopted[0]
    adopted[0].git("reset", "-q", "--hard")
    adopted[0].git("clean", "-qfd")


def test_the_manifest_names_the_folder_and_the_contracts_and_no_test(adopted):
    text = manifest_text(adopted[0])
    manifest = tomllib.loads(text)
    assert manifest["tests"] == [{"path": "tests", "adopt": True}]
    assert manifest["benchmarks"] == ["bench"]
    assert manifest["ops"] == {
        "rms_norm": {"kernel": "tinyops.norm:RMSNorm"},
        "kl_div": {"kernel": "tinyops.losses:kl_div"},
        "write_pages": {"kernel": "tinyops.cache:write_pages", "mutates": ["cache"]},
        "rotate_pairs": {"kernel": "tinyops.rotate:rotate_pairs"},
    }
    assert [entry["paths"] for entry in manifest["unguarded"]] == [["tinyops/filling.py"]]
    assert all(line in text for line in BY_HAND.splitlines())


def test_every_test_runs_and_a_few_calls_get_every_check(adopted):
    finished = adopted[1]
    assert [finding["verdict"] for finding in finished.result("pytest")["findings"]] == ["passed"] * 11
    assert finished.result("write_pages")["id"] == (
        "write_pages/cache:[8x16]/dtype:float32/pages:[3]/pages_dtype:int64/values:[3x16]"
    )
    # Of its three sizes, only the largest takes the loop round twice, and the other two meet the tile alike.
    assert sorted(result["params"]["p"] for result in finished.results("kl_div")) == [[4, 50], [4, 300]]
    assert finished.result("rotate_pairs")["reason"] == "no_reference"


def test_it_ends_with_what_is_guarded_and_what_is_not(adopted):
    notes = notes_of(adopted[1])
    assert "Adopted 11 tests in 1 file: 11 passed." in notes
    assert "kl_div (tinyops.losses:kl_div): 3 tests, every check on 2 calls, timed at 3 sizes" in notes
    assert "no reference, as its test does not compare" in notes
    assert "timed only at sizes that cannot fill a GPU" in notes
    assert "Not guarded in tinyops/filling.py: _fill" in notes
    [weak] = [note for note in adopted[1].run["notes"] if note.startswith("Weak test")]
    assert "test_kl_div" in weak and "a result 5% off" in weak


def test_a_second_run_adds_only_what_is_new_and_takes_a_tested_file_off_the_unguarded(library):
    before = manifest_text(library)
    filling = "def fill(x):\n    _fill[(1,)](x)\n"
    library.write("tinyops/filling.py", UNTESTED + filling)
    test = "import torch\nfrom tinyops.filling import fill\ndef test_fill(): fill(x := torch.zeros(1)); assert x == 1"
    library.write("tests/test_filling.py", test)
    library.write("tests/test_broken.py", "import not_installed")
    finished = library.kernelgate("adopt", "tests", *HERE)
    manifest = tomllib.loads(manifest_text(library))
    assert manifest["ops"].pop("fill") == {"kernel": "tinyops.filling:fill", "mutates": ["x"]}
    assert manifest == {key: value for key, value in tomllib.loads(before).items() if key != "unguarded"}
    errors = [result["id"] for result in finished.run["results"] if result["verdict"] == "error"]
    assert (finished.code, errors) == (3, ["pytest/tests/test_broken.py"])
    assert "not_installed" in finished.stdout


def test_faults_that_the_tests_let_by_are_found_with_and_without_a_reference(library):
    library.edit("tinyops/losses.py", "tl.sum(total))", "tl.sum(total) * 1.01)")
    library.edit("tinyops/rotate.py", "2 * pair + 1, mask=pair < pairs)\n    tl.store", "2 * pair + 1)\n    tl.store")
    library.edit("tinyops/norm.py", "(dy * unit).flatten", "dy.flatten")
    finished = library.kernelgate("correctness", *HERE)
    findings = [(result["op"], finding) for result in finished.run["results"] for finding in result["findings"]]
    failed = {(op, finding["check"]) for op, finding in findings if finding["verdict"] == "failed"}
    assert failed == {("kl_div", "accuracy"), ("rotate_pairs", "memory"), ("rms_norm", "accuracy")}
    repeat = finished.result("rotate_pairs")["repeat"]
    again = library.kernelgate("correctness", "--case", finished.result("rotate_pairs")["id"], *HERE)
    assert "--case" in repeat and [result["verdict"] for result in again.run["results"]] == ["failed"]


def test_a_case_keeps_its_baseline_when_its_test_is_renamed_and_only_changed_tests_are_watched_again(library):
    store = ("--store", str(library.root.with_name("store")))
    shutil.rmtree(library.root / ".kernelgate/cached-traces")
    stored = library.kernelgate("perf", "--accept", *store, *HERE)
    assert stored.code == 0, stored
    sizes = [result["params"]["p"] for result in stored.results("kl_div")]
    assert sorted(sizes) == [[2, 512], [2, 1024], [4, 300]]
    assert [7, 64] in [result["params"]["x"] for result in stored.results("rotate_pairs")]

    library.edit("tinyops/losses.py", "import torch", "# A comment\nimport torch")
    shutil.rmtree(library.root / ".kernelgate/cached-traces")  # as in another job's checkout
    assert "watching tests" not in library.kernelgate("perf", "--op", "kl_div", *store, *HERE).stdout
    library.git("mv", "tests/test_ops.py", "tests/test_operators.py")
    library.edit("tests/test_operators.py", "def test_kl_div", "def test_divergence")
    renamed = library.kernelgate("perf", "--op", "kl_div", "--require-baseline", *HERE)
    assert "watching tests" in renamed.stdout
    assert all(result["comparisons"] for result in renamed.run["results"])
    assert {result["id"] for result in renamed.run["results"]} == {result["id"] for result in stored.results("kl_div")}
    assert not (library.root / "bench/data").exists() and not (library.root / "last.pt").exists()


def test_shards_divide_the_files_and_their_calls(library):
    test = (library.root / "tests/test_ops.py").read_text()
    head, _, rotation = test.partition("def test_rotating")
    library.write(
        "tests/test_ops.py", head.partition("@pytest.mark")[0] + "def test_write" + head.partition("def test_write")[2]
    )
    library.write("tests/test_rotation.py", f"import pytest, tinyops, torch\ndef test_rotating{rotation}")
    shards = [library.kernelgate("correctness", "--quick", "--shard", f"{number}/2", *HERE) for number in (1, 2)]
    ops = [{result["op"] for result in shard.run["results"]} for shard in shards]
    assert ops == [{"pytest", "write_pages"}, {"pytest", "rotate_pairs"}]
    assert library.run_verbatim("merge", *(shard.out for shard in shards)).returncode == 0


def test_a_name_that_no_test_shows_is_refused(library):
    finished = library.kernelgate("correctness", "--op", "rms_nrom", *HERE)
    assert finished.code == 2 and "rms_norm" in finished.stderr


def test_a_program_alone_gives_checks_without_a_reference(tmp_path):
    project = library_in(tmp_path)
    finished = project.kernelgate("adopt", "--run", "train.py", *HERE)
    assert tomllib.loads(manifest_text(project))["benchmarks"] == ["train.py"]
    assert (finished.code, finished.result("rms_norm")["reason"]) == (0, "no_reference")


PINNED = """
    [ops.write_pages]
    kernel = "tinyops.cache:write_pages"
    reference = "test"
    mutates = ["cache"]
    correctness = [{ cases = [{ test = "tests/test_ops.py::test_write_pages" }] }]

    [ops.rms_norm]
    kernel = "tinyops.norm:RMSNorm"
    reference = "test_ops:plain_rms_norm"
    correctness = [{ cases = [{ test = "tests/test_ops.py::test_rms_norm[100-fp16]" }] }]
"""


@pytest.fixture
def pinned(tmp_path):
    project = library_in(tmp_path)
    project.write("suites/manifest.toml", PINNED)
    return project


def test_pinned_cases_keep_their_ids_and_run_although_a_marker_leaves_their_tests_out(pinned):
    pinned.write("pytest.ini", "[pytest]\naddopts = -m slow\nmarkers = slow")
    finished = pinned.kernelgate("correctness", *HERE)
    assert {result["id"]: result["verdict"] for result in finished.run["results"]} == {
        "write_pages/test:test_write_pages+7ae2e3f6": "passed",
        "rms_norm/test:test_rms_norm-100-fp16+c2907b11": "passed",
    }


def test_a_pinned_case_whose_test_is_gone_is_not_the_kernels_fault(pinned):
    pinned.edit("tests/test_ops.py", "def test_write_pages", "def test_writing")
    finished = pinned.kernelgate("correctness", "--op", "write_pages", *HERE)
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
def test_a_test_that_pytest_cannot_get_to_is_undecided(pinned, file, text, cause):
    pinned.write("suites/manifest.toml", '    tests = [{ path = "tests", adopt = true }]' + PINNED)
    pinned.write(file, text)
    finished = pinned.kernelgate("correctness", *HERE)
    assert finished.code == 3
    assert {(result["verdict"], cause in result["message"]) for result in finished.run["results"]} == {("error", True)}


STOPPING_TESTS = """
    import os, signal, tinyops, torch

    def test_it():
        with open(os.environ["BEGUN"], "a") as begun:
            begun.write(__name__[-1])
        if __name__ == open(os.environ["STOP_IN"]).read():
            os.kill(os.getpid(), signal.SIGKILL)
        tinyops.rotate_pairs(torch.randn(2, 8), 0.3)
"""


def test_a_run_that_was_killed_is_resumed_without_the_files_that_it_had_finished(tmp_path):
    project, begun = library_in(tmp_path / "library"), tmp_path / "begun"
    project.write("suites/manifest.toml", 'tests = [{ path = "stopping", adopt = true }]')
    for name in "ab":
        project.write(f"stopping/test_{name}.py", STOPPING_TESTS)

    def check(*flags, stop_in):
        begun.write_text("")
        (tmp_path / "stop_in").write_text(stop_in)
        arguments = ("correctness", "--quick", "--device", "cpu", *HERE, *flags)
        return project.run_verbatim(*arguments, BEGUN=str(begun), STOP_IN=str(tmp_path / "stop_in"))

    assert check(stop_in="test_b").returncode == -9
    finished = check("--resume", stop_in="")
    assert (finished.returncode, begun.read_text()[0]) == (0, "b"), finished
    results = json.loads((project.root / ".kernelgate/correctness/run.json").read_text())["results"]
    assert [result["op"] for result in results] == ["pytest", "pytest", "tinyops.rotate.rotate_pairs"]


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


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("a:RMSNorm", "rms_norm"),
        ("a:LigerFusedMoEFunction.apply", "liger_fused_moe_function"),
        ("a:LigerDyT", "liger_dyt"),
        ("a:LigerJSD", "liger_jsd"),
        ("a:SwiGLU", "swiglu"),
        ("a.b:torch.ops.space.taken.default", "b_taken"),
    ],
)
def test_names_of_entries(kernel, name):
    assert choose_operator_name(kernel, {"taken"}) == name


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
    def scaled(x, rate=1e-3, eps=1e-6): return rate * launch(x, eps)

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

    def test_with_a_small_float_that_is_no_epsilon():
        x = torch.randn(2, 64)
        torch.testing.assert_close(unit.scaled(x), 1e-3 * torch.nn.functional.normalize(x))

    def test_with_one():
        x = torch.randn(2, 64)
        torch.testing.assert_close(unit.squared(x), x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt())
"""


def test_an_epsilon_that_the_tests_reference_lacks_is_no_fault_and_a_wrong_one_is(tmp_path):
    project = SampleProject(tmp_path)
    project.write("unit.py", UNIT)
    project.write("test_unit.py", UNIT_TESTS)
    finished = project.kernelgate("adopt", "test_unit.py", *HERE)
    for op, name in (("by_default", "eps"), ("unit", "tiny"), ("scaled", "eps")):
        result = finished.result(op)
        assert (result["verdict"], f"reference leaves out {name}" in result["message"]) == ("passed", True), result
    assert finished.result("squared")["message"].startswith("wrong on small values")
