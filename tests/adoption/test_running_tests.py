"""A library's own tests on the workers: with its settings, its marks, an emulated GPU, and crashes."""

import pytest
from support.commands import environment
from support.projects import SampleProject

HERE = ("--workers", "0")
MANIFEST = 'tests = [{ path = "checks", adopt = true, args = ["-m", "not slow"] }]'
SETTINGS = """
    [pytest]
    addopts = -x --strict-markers --strict-config -n 2 -p own_plugin -p no:benchmark
    faulthandler_timeout = 60
    markers = slow
    python_files = check_*.py
    pythonpath = plugins
"""
SAYING_CUDA = """
    import pytest, torch, doubling

    pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    close = torch.testing.assert_close

    def on_a_gpu(x):
        assert x.is_cuda and x.device.type == "cuda" and x.device == torch.device("cuda:0")
        return doubling.sound(x)

    def test_factories():
        x = torch.randn(9, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        close(on_a_gpu(x + torch.ones_like(x, device=x.device) + x.new_zeros(9, device=0)), 2 * x + 2)

    def test_a_move_copies():
        host = torch.ones(9)
        x = host.cuda()
        snapshot = x.cpu()
        x += 1
        assert (host.sum(), snapshot.sum(), host.is_cuda, snapshot.is_cuda) == (9, 9, False, False)
        assert x.to("cuda") is x and x.to("cuda", torch.float16).dtype == torch.float16

    def test_a_host_tensor_is_refused():
        with pytest.raises(AssertionError): on_a_gpu(torch.ones(3))

    def test_modules_and_an_optimizer():
        layer = torch.nn.Linear(9, 9, device="cuda").to("cuda").cuda()
        optimizer, before = torch.optim.Adam(layer.parameters()), layer.weight.detach().clone()
        layer(on_a_gpu(torch.ones(9, device="cuda"))).sum().backward()
        optimizer.step()
        assert layer.weight.is_cuda and not torch.equal(layer.weight, before)

    def test_autocast():
        x = torch.randn(4, 4).to(device="cuda")
        with torch.autocast("cuda"):
            assert torch.is_autocast_enabled() and (x @ x).dtype == torch.float16
            close(on_a_gpu(x), 2 * x)
            assert x.half().softmax(0).dtype == x.half().sum().dtype == (x.half() ** 2).dtype == torch.float32
        with torch.autocast("cpu"):
            assert x.bfloat16().softmax(0).dtype == (x @ x).dtype == torch.bfloat16

    def test_the_default_device_and_streams():
        with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            close(on_a_gpu(torch.ones(3)), torch.full((3,), 2.0))
        torch.cuda.synchronize()

    def test_torchscript():
        assert torch.jit.script(scripted)(torch.ones(2, device="cuda")).sum() == 4

    def scripted(x): return x + torch.ones(2)

    def test_a_graph(): torch.cuda.CUDAGraph()
"""
OTHERS = """
    import hypothesis, pytest, subprocess, sys, torch, doubling

    def test_from_a_plugin(answer): assert answer == 42
    def test_wrong(): assert doubling.sound(torch.ones(2)).sum() == 5
    def test_after_a_failure(): assert doubling.sound(torch.ones(2)).sum() == 4
    @pytest.mark.slow
    def test_deselected(): assert False
    @pytest.mark.xfail(reason="known")
    def test_expected_to_fail(): assert doubling.sound(torch.ones(77)).sum() == 0
    @pytest.mark.xfail(strict=True)
    def test_expected_to_fail_and_passes(): pass
    @hypothesis.settings(max_examples=3, deadline=None)
    @hypothesis.given(hypothesis.strategies.integers(1, 9))
    def test_drawn(n): assert doubling.sound(torch.ones(n)).sum() == 2 * n
    def test_in_another_process(): subprocess.run([sys.executable, "-c", "pass"], check=True)
    def test_minds_being_watched(): assert "_kernelgate_" not in sys._getframe().f_code.co_names
    calls = []
    def test_flaky():
        calls.append(1)
        assert len(calls) > 1
    @pytest.fixture
    def untidy():
        yield
        raise KeyError("in the teardown")
    def test_teardown(untidy): pass
    import triton, triton.language as tl
    @triton.jit
    def broken(x): tl.load(x).no_such_method()
    def test_error_in_a_kernel(): broken[(1,)](torch.ones(1, device="cuda"))
"""


def endings(finished):
    findings = [finding for result in finished.results("pytest") for finding in result.get("findings", [])]
    return {finding["check"].partition("::")[2]: finding.get("reason", finding["verdict"]) for finding in findings}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("floor"), MANIFEST)
    project.write("pytest.ini", SETTINGS)
    project.write("plugins/own_plugin.py", "import pytest\n@pytest.fixture\ndef answer(): return 42")
    project.write("checks/conftest.py", 'collect_ignore = ["check_ignored.py"]')
    project.write("checks/check_ignored.py", "def test_ignored(): assert False")
    project.write("checks/test_not_named_so.py", "def test_not_collected(): assert False")
    project.write("checks/check_cuda.py", SAYING_CUDA)
    project.write("checks/check_others.py", OTHERS)
    return project.kernelgate("correctness", "--quick", "-v", *HERE)


def test_each_test_ends_as_under_pytest_on_a_gpu(finished):
    not_passed = {name: ending for name, ending in endings(finished).items() if ending != "passed"}
    assert not_passed == {
        "test_a_graph": "needs_gpu",
        "test_wrong": "failed",
        "test_expected_to_fail": "skipped_by_project",
        "test_expected_to_fail_and_passes": "failed",
        "test_flaky": "failed",
        "test_teardown": "failed",
        "test_error_in_a_kernel": "failed",
    }, finished.stdout
    assert len(endings(finished)) == 19


def test_a_test_that_is_expected_to_fail_gives_no_case(finished):
    assert sorted(result["params"]["x"] for result in finished.results("doubling.sound")) == [[2], [3], [9]]


def test_a_failure_has_pytests_own_message(finished):
    assert "assert tensor(4.) == 5" in finished.stdout
    assert "it passed when it was run again, so it is flaky" in finished.stdout


def test_an_error_in_a_kernel_ends_with_the_kernels_line(finished):
    findings = {it["check"]: it for result in finished.results("pytest") for it in result.get("findings", [])}
    line = OTHERS.splitlines().index("    def broken(x): tl.load(x).no_such_method()") + 1
    message = findings["checks/check_others.py::test_error_in_a_kernel"]["message"]
    assert message.endswith(f"at checks/check_others.py:{line}, in broken")


SPREAD = """
    import ctypes, os, pytest, time

    @pytest.mark.parametrize("n", range(14))
    def test_noted(n):
        open(os.path.join(os.environ["NOTES"], str(os.getpid())), "w").close()
        time.sleep(0.2)

    def test_crashes(): ctypes.string_at(0)
    def test_beside_the_crash(): pass
    def test_slow(): time.sleep(99)
"""


SLOW_NEIGHBOURS = """
    import os, pytest, time, uuid

    @pytest.fixture(scope="session")
    def batch(): return uuid.uuid4().hex

    @pytest.mark.parametrize("n", range(128))
    def test_noted(n, batch):
        with open(os.path.join(os.environ["NOTES"], str(n)), "a") as note: print(batch, file=note)
        if n < 5: time.sleep(0.7)
"""


def test_a_slow_batch_hands_its_other_tests_back_and_each_runs_once(tmp_path):
    project = SampleProject(tmp_path / "project", MANIFEST)
    project.write("checks/test_slow.py", SLOW_NEIGHBOURS)
    (notes := tmp_path / "notes").mkdir()
    finished = project.kernelgate("correctness", "--workers", "2", "--timeout", "9", NOTES=str(notes))
    assert finished.code == 0 and list(endings(finished).values()) == ["passed"] * 128
    batches = [(notes / str(n)).read_text().split() for n in range(128)]
    assert all(len(its_batches) == 1 for its_batches in batches)
    assert len({batch for [batch] in batches[:5]}) == 5
    assert len({batch for [batch] in batches[5:]}) < 100


# Each test passes alone. Like an autotuner's choice, what one leaves in its process suits only some later tests.
LEAVES_STATE = """
    import pytest, leftovers

    @pytest.mark.parametrize("n", range(12))
    def test_step(n):
        assert not leftovers.passed or (leftovers.passed[-1] == n - 1 and n != {fails_after_others})
        leftovers.passed.append(n)
"""


@pytest.mark.parametrize(("fails_after_others", "code"), [(None, 0), (11, 1)])
def test_a_failure_that_depends_on_the_order_counts_only_if_pytests_order_has_it(tmp_path, fails_after_others, code):
    project = SampleProject(tmp_path, MANIFEST)
    project.write("leftovers.py", "passed = []")
    project.write("checks/test_order.py", LEAVES_STATE.format(fails_after_others=fails_after_others))
    finished = project.kernelgate("correctness", "--workers", "2")
    assert "testing in order" in finished.stdout and finished.code == code
    assert endings(finished) == {
        f"test_step[{n}]": "failed" if n == fails_after_others else "passed" for n in range(12)
    }


@pytest.mark.parametrize(("is_forbidden", "compiled"), [("", ["library"]), ("1", [])])
def test_bytecode_is_written_for_installed_libraries_and_never_for_the_project(tmp_path, is_forbidden, compiled):
    project = SampleProject(tmp_path / "project", MANIFEST)
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "library.py").write_text("import plugin")
    project.write("plugin.py", "")
    project.write("late.py", "")
    project.write("checks/test_imports.py", "import library\ndef test_it():\n    import late")
    path = f"{environment()['PYTHONPATH']}:{installed}"
    finished = project.kernelgate(
        "correctness", "--workers", "1", PYTHONPATH=path, PYTHONDONTWRITEBYTECODE=is_forbidden
    )
    assert finished.code == 0
    assert [file.name.partition(".")[0] for file in tmp_path.rglob("*.pyc")] == compiled


def test_tests_are_spread_over_the_workers_and_a_crash_costs_only_its_own(tmp_path):
    project = SampleProject(tmp_path / "project", MANIFEST)
    project.write("checks/test_spread.py", SPREAD)
    (notes := tmp_path / "notes").mkdir()
    finished = project.kernelgate("correctness", "--workers", "2", "--timeout", "4", NOTES=str(notes))
    not_passed = {name: ending for name, ending in endings(finished).items() if ending != "passed"}
    assert not_passed == {"test_crashes": "failed", "test_slow": "beyond_interpreter"}
    assert len(endings(finished)) == 17 and len(list(notes.iterdir())) > 1
    assert "test_spread.py" in finished.stdout and "SIGSEGV" in finished.stdout


OVERRUNNING = """
    import torch, triton, triton.language as tl

    @triton.jit
    def fill(pointer, BLOCK: tl.constexpr):
        tl.store(pointer + tl.arange(0, BLOCK), 1.0)

    def ones(n, block):
        y = torch.empty(n)
        fill[(1,)](y, block)
        return y

    def test_too_far(): assert ones(8, 65536).sum() == 8
    def test_afterwards(): assert ones(8, 8).sum() == 8

    def test_invented_seeds_follow_from_the_last():
        drawn = []
        for _ in range(2):
            torch.manual_seed(1)
            drawn.append((torch.seed(), torch.seed()))
        assert drawn[0] == drawn[1] and len(set(drawn[0])) == 2
"""


def test_a_store_past_a_tensor_fails_its_own_test_and_no_later_one(tmp_path):
    project = SampleProject(tmp_path, 'tests = [{ path = "checks", adopt = true }]')
    project.write("checks/test_filling.py", OVERRUNNING)
    finished = project.kernelgate("correctness", "--check", "accuracy", *HERE)
    [result] = [result for result in finished.run["results"] if result["id"].endswith("test_filling.py")]
    failed = [finding for finding in result["findings"] if finding["verdict"] != "passed"]
    assert [(finding["check"].rpartition(":")[2], finding["kind"]) for finding in failed] == [
        ("test_too_far", "write outside a tensor")
    ]


SHORT_OF_MEMORY = """
    import gc, weakref, pytest

    gc.disable()  # a large process collects its oldest garbage too seldom to count on
    blocks = weakref.WeakSet()

    class Block:
        def __init__(self):
            if len(blocks) == 2: raise MemoryError
            blocks.add(self)

    @pytest.mark.parametrize("count", [3, 1])
    def test_allocates(count):
        held = []
        for _ in range(count): held.append(Block())
"""


def test_a_test_that_fits_is_not_lost_to_what_one_that_does_not_fit_has_left(tmp_path):
    project = SampleProject(tmp_path, 'tests = [{ path = "checks", adopt = true }]')
    project.write("checks/test_memory.py", SHORT_OF_MEMORY)
    [result] = project.kernelgate("correctness", "--workers", "1").run["results"]
    lost = [finding["check"] for finding in result["findings"] if finding.get("reason") == "out_of_memory"]
    assert (result["verdict"], lost) == ("undecided", ["checks/test_memory.py::test_allocates[3]"])
