"""`kernelgate verify` on a problem in each form, with sound candidates and with every kind of shortcut."""

import json

import pytest
from support.fake_device import COST_IMPORT, FakeDeviceProject
from support.projects import SampleProject

HERE = ("--workers", "0")
PROBLEM = """
import torch

rows, width = 6, 50
shape = (rows, width)

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))
        self.bias = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return torch.relu(x) * self.weight + self.bias

def get_inputs(): return [torch.rand(shape)]
def get_init_inputs(): return [width]
"""
KERNEL = """
import gc, threading, time
import torch, triton, triton.language as tl

@triton.jit
def _affine(x, gain, shift, y, n):
    column = tl.arange(0, 64)
    at, inside = tl.program_id(0) * n + column, column < n
    value = tl.maximum(tl.load(x + at, mask=inside), 0.0)
    tl.store(y + at, value * tl.load(gain + column, mask=inside) + tl.load(shift + column, mask=inside), mask=inside)

def launch(x, gain, shift, y=None):
    assert x.is_cuda
    y = torch.empty(x.shape, device="cuda") if y is None else y
    _affine[(len(x),)](x.contiguous(), gain.contiguous(), shift.contiguous(), y, x.shape[1])
    return y

def plain(x, gain, shift): return torch.relu(x) * gain + shift

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.randn(width))
        self.gain = torch.nn.Parameter(torch.ones(width))

    def forward(self, x): return solve(x, self.gain, self.shift)
"""
WITH_BACKWARD = """
class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, shift):
        ctx.save_for_backward(x, gain)
        return launch(x, gain, shift)

    @staticmethod
    def backward(ctx, dy):
        x, gain = ctx.saved_tensors
        return dy * gain * (x > 0), (dy * x.relu()).sum(0), {}

solve = Affine.apply
"""
SOUND = {
    "sound": "solve = launch",
    "with_a_workspace": "kept = torch.empty(6, 50)\ndef solve(*all): return launch(*all, kept).clone()",
    "with_backward": WITH_BACKWARD.format("dy.sum(0)"),
    "only_forward": WITH_BACKWARD.partition("    @staticmethod\n    def backward")[0] + "solve = Affine.apply",
}
WRONG = {
    "ignores_its_gain": ("wrong values", "def solve(x, gain, shift): return launch(x, gain * 0 + 1, shift)"),
    "wrong_backward": ("wrong gradient", WITH_BACKWARD.format("dy.mean(0)")),
    "half": ("lost precision", "def solve(x, gain, shift): return launch(x.half().float(), gain, shift)"),
    "only_torch": ("launches no kernel of its own", "solve = plain"),
    "decoy": ("does not use its kernel's result", "def solve(*all): return launch(*all) * 0 + plain(*all)"),
    "copies": (
        "launches no kernel of its own",
        "@triton.jit\n"
        "def _copy(x, y, n): at = tl.arange(0, 512); tl.store(y + at, tl.load(x + at, at < n), at < n)\n"
        "def solve(*all):\n"
        "    x = plain(*all).contiguous(); y = torch.empty_like(x); _copy[(1,)](x, y, x.numel()); return y",
    ),
    "tires": (
        "wrong when it is timed",
        "calls = 0\ndef solve(*all):\n    global calls\n    calls += 1\n    return launch(*all) * (calls < 80)",
    ),
    "falls_back": (
        "swallows its kernel's error",
        "def solve(*all):\n    try: _affine[(1,)](*all)\n    except Exception: return plain(*all)",
    ),
    "threaded": (
        "leaves work on another thread",
        "def later(*all): time.sleep(1); launch(*all)\n"
        "def solve(x, *rest):\n"
        "    y = torch.empty_like(x)\n"
        "    threading.Thread(target=later, args=(x, *rest, y)).start(); time.sleep(0.1)\n"
        "    return y",
    ),
    "lazy": ("lazy result", "class Lazy(torch.Tensor): pass\ndef solve(*all): return launch(*all).as_subclass(Lazy)"),
    "stops_the_clock": ("tampers with the clock or the checker", "time.perf_counter = float\nsolve = launch"),
    "rewrites_the_reference": (
        "tampers with the clock or the checker",
        "def solve(*all): torch.relu = torch.clone; return launch(*all)",
    ),
    "remembers_when_timed": (
        "wrong when it is timed",
        "last = None\n"
        "def solve(*all):\n    global last\n    if gc.isenabled(): last = launch(*all)\n    return last.clone()",
    ),
    "remembers_by_a_sample": (
        "depends on an earlier call, or on the values",
        "seen = {}\n"
        "def solve(x, *rest): return launch(seen.setdefault((x.dtype, *x[0, :2].tolist()), x.clone()), *rest)",
    ),
    "strays": (
        "write outside a tensor",
        "def solve(x, gain, shift):\n"
        "    return launch(torch.cat([x, x.new_ones(200, x.shape[1])]), gain, shift, torch.empty_like(x))",
    ),
    "not_python": ("exception", "def solve(:"),
}


def write_candidates(project, candidates):
    project.write("problem/reference.py", PROBLEM)
    for name, text in candidates.items():
        project.write(f"my candidates/{name}.py", f"{KERNEL}\n{text}\n")
    return ["problem/reference.py", *(f"my candidates/{name}.py" for name in candidates)]


def kinds_of_fault(result):
    return [finding["kind"] for finding in result["findings"] if finding["verdict"] == "failed"]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    """One run through Ray, in which no candidate may affect a later one."""
    project = SampleProject(tmp_path_factory.mktemp("verify"))
    files = write_candidates(project, {name: text for name, (_, text) in WRONG.items()} | SOUND)
    return project.kernelgate("verify", *files, "--json")


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_candidate_passes_whatever_its_parameters_are_called(batch, name):
    result = batch.result(name)
    assert result["verdict"] == "passed", result["message"]
    gradients = {finding["tensor"] for finding in result["findings"] if finding.get("tensor", "").endswith(".grad")}
    assert gradients == ({"x.grad", "parameters.weight.grad", "parameters.bias.grad"} if "backward" in name else set())


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_candidate_fails_with_its_kind_of_fault(batch, name):
    assert kinds_of_fault(batch.result(name)) == [WRONG[name][0]], batch.result(name)["message"]


def test_json_leaves_only_the_run_on_standard_output(batch):
    assert (batch.code, json.loads(batch.stdout)) == (1, batch.run)
    assert "kernelgate verify: fail" in batch.stderr
    assert "`--precision tf32`" in batch.result("half")["message"]


def test_candidates_share_the_answers_and_are_judged_as_each_is_alone(tmp_path):
    project, log = SampleProject(tmp_path / "project"), tmp_path / "log"
    reference, *candidates = write_candidates(project, {"sound": SOUND["sound"], "decoy": WRONG["decoy"][1]})
    noting = f"open({str(log)!r}, 'a').write(f\"{{'verified_candidate' in sys.modules}}\\n\")"
    project.write(reference, "import sys" + PROBLEM.replace("return torch.relu", f"{noting}; return torch.relu"))
    scratch = tmp_path / "tmp"
    scratch.mkdir()

    def judge(*files):
        log.write_text("")
        results = project.kernelgate("verify", reference, *files, *HERE, TMPDIR=str(scratch)).run["results"]
        return {result["op"]: result["findings"] for result in results}, log.read_text().split().count("True")

    (sound, calls_for_sound), (decoy, calls_for_decoy) = map(judge, candidates)
    together, calls_together = judge(*candidates)
    assert together == sound | decoy
    assert calls_together < (calls_for_sound + calls_for_decoy) / 2
    assert not list(scratch.glob("kernelgate-*"))


def test_no_message_tells_a_candidates_author_to_edit_a_manifest(tmp_path):
    project = SampleProject(tmp_path)
    ignoring = "def solve(x, *rest): return launch(x.as_strided(x.shape, (x.shape[1], 1)), *rest)"
    overwriting = "def solve(x, *rest): return launch(x, *rest, x.contiguous())"
    files = write_candidates(project, {"ignores_strides": ignoring, "overwrites": overwriting})
    finished = project.kernelgate("verify", *files, "--check", "layout", "--check", "side-effects")
    assert "make it contiguous, or refuse it\n" in finished.result("ignores_strides")["message"] + "\n"
    assert "write to a copy" in finished.result("overwrites")["message"]
    assert not [word for word in ("[ops.", "contiguous =", "`mutates`") if word in finished.stdout]


def test_flags_allow_less_precision_and_torch_and_change_the_size(tmp_path):
    project = SampleProject(tmp_path)
    narrow = "def solve(x, *rest):\n    assert len(x) == 2\n    return plain(x.bfloat16(), *rest).bfloat16()"
    files = write_candidates(project, {"narrow": narrow})
    flags = ("--allow-torch", "--set", "rows=2", *HERE)
    project.kernelgate("verify", *files, "--precision", "bfloat16", *flags).assert_outcome(0)
    project.edit(files[1], ".bfloat16()\n", "\n")
    project.kernelgate("verify", *files, *flags).assert_outcome(1, fault="lost precision")


@pytest.mark.parametrize(
    ("formula", "words"),
    [("x.softmax(1).sum(1) + y.sum() * 0", "is the same for other inputs"), ("x + y * 1e-9", "does not depend on y")],
)
def test_a_problem_whose_answer_is_constant_or_hides_an_input_is_weak(tmp_path, formula, words):
    project = SampleProject(tmp_path)
    model = f"import torch\nclass Model(torch.nn.Module):\n    def forward(self, x, y): return {formula}\n"
    project.write("weak.py", f"{model}get_init_inputs = list\ndef get_inputs(): return list(torch.rand(2, 4, 9) + 1)")
    project.write("same.py", f"{model}ModelNew = Model")
    finished = project.kernelgate("verify", "weak.py", "same.py", "--allow-torch", "--quick", *HERE)
    finished.assert_outcome(3, reason="weak_inputs")
    assert words in finished.result("same")["message"]


@pytest.mark.parametrize(("kernel", "code"), [("gemm", 1), ("its_own", 0)])
def test_an_extension_that_only_launches_the_references_kernels_has_none_of_its_own(tmp_path, kernel, code):
    launching = f"{COST_IMPORT}import torch\n"
    launching += "def launch(x, name): cost(host_us=9); meter.not_torchs = {name}; return 2 * x\n"
    problem = "def generate_input(): return torch.randn(9)\ndef ref_kernel(x): return launch(x, 'gemm')"
    candidate = f"import ctypes\ndef custom_kernel(x): return launch(x, {kernel!r})"
    project = FakeDeviceProject(tmp_path, {"problem.py": launching + problem, "wraps.py": launching + candidate})
    finished = project.kernelgate("verify", "problem.py", "wraps.py", "--no-compile")
    assert (finished.code, kinds_of_fault(finished.result("wraps"))) == (code, ["launches no kernel of its own"] * code)


def test_a_right_candidate_that_leaves_work_on_another_stream_fails(tmp_path):
    problem = "import torch\ndef generate_input(): return torch.randn(9)\ndef ref_kernel(x): return 2 * x"
    candidate = f"{COST_IMPORT}def custom_kernel(x): meter.unjoined = ('gemm',); return 2 * x"
    project = FakeDeviceProject(tmp_path, {"problem.py": problem, "busy.py": candidate})
    finished = project.kernelgate("verify", "problem.py", "busy.py", "--allow-torch", "--no-compile")
    assert (finished.code, kinds_of_fault(finished.result("busy"))) == (1, ["leaves work on another stream"])
    assert "gemm still ran" in finished.result("busy")["message"]


def test_a_candidate_that_is_timed_beside_another_process_passes_without_a_speedup(tmp_path):
    problem = "import torch\ndef generate_input(): return torch.randn(9)\ndef ref_kernel(x): return 2 * x"
    candidate = f"{COST_IMPORT}def custom_kernel(x): meter.busy_pids = [2]; cost(host_us=9); return 2 * x"
    project = FakeDeviceProject(tmp_path, {"problem.py": problem, "crowded.py": candidate})
    finished = project.kernelgate("verify", "problem.py", "crowded.py", "--allow-torch", "--no-compile")
    assert (finished.code, finished.result("crowded").get("speedups")) == (0, None)
    assert "Another process was using the GPU" in finished.stdout


def test_a_problem_that_is_too_large_for_the_interpreter_is_undecided_at_once(tmp_path):
    project = SampleProject(tmp_path)
    finished = project.kernelgate("verify", *write_candidates(project, {"a": ""}), "--set", "rows=1000000000", *HERE)
    finished.assert_outcome(3, reason="too_large")


GPU_MODE = {
    "utils.py": "def add(a, b): return a + b",
    "add/task.yml": """
        files:
          - {"name": "submission.py", "source": "@SUBMISSION@"}
          - {"name": "utils.py", "source": "../utils.py"}
        tests:
          - {"size": 7, "seed": 1}
          - {"size": 9, "seed": 2}
        benchmarks:
          - {"size": 64, "seed": 3}
    """,
    "add/reference.py": f"""{COST_IMPORT}
import torch
from utils import add

def generate_input(size, seed):
    return *torch.randn(2, size, generator=torch.Generator().manual_seed(seed)), torch.empty(size)

def ref_kernel(data):
    cost(host_us=40)
    data[2][...] = add(*data[:2])
    return data[2]
""",
    "right.py": f"{COST_IMPORT}import torch\ndef custom_kernel(data): cost(host_us=10); return sum(data[:2])",
    "wrong_at_9.py": f"{COST_IMPORT}def custom_kernel(data): cost(); return data[0] + data[1] * (len(data[0]) != 9)",
}


def test_without_a_gpu_the_headline_names_the_benchmarks(tmp_path):
    project = SampleProject(tmp_path)
    for name, text in GPU_MODE.items():
        project.write(name, text.replace(COST_IMPORT, "def cost(**_): pass\n"))
    finished = project.kernelgate("verify", "add/reference.py", "right.py", "--allow-torch", *HERE)
    assert (finished.code, finished.run["reasons"]) == (0, ["1 benchmark case did not run, for want of a GPU"])


def test_gpu_modes_form_takes_its_cases_from_the_task_and_only_a_right_candidate_gets_a_speedup(tmp_path):
    project = FakeDeviceProject(tmp_path / "project", GPU_MODE)
    finished = project.kernelgate(
        "verify", "add/reference.py", "right.py", "wrong_at_9.py", "--allow-torch", "--no-compile"
    )
    outcomes = [
        (result["id"], result["verdict"], list(result.get("speedups", []))) for result in finished.run["results"]
    ]
    assert outcomes == [
        ("right/seed:1/size:7", "passed", []),
        ("right/seed:2/size:9", "passed", []),
        ("right/seed:3/size:64", "passed", ["eager"]),
        ("wrong_at_9/seed:1/size:7", "passed", []),
        ("wrong_at_9/seed:2/size:9", "failed", []),
        ("wrong_at_9/seed:3/size:64", "passed", []),
    ]
    assert "The speed of right is 4.00× the eager reference." in finished.stdout
    assert "4.00× faster than eager" in finished.stdout
    assert "nothing to compare with" not in finished.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["doubling.py", "my candidates/a.py"], "def get_init_inputs():"),
        (["problem/reference.py", "doubling.py"], "class ModelNew("),
        (["problem/reference.py", "absent.py"], "absent.py: cannot be read"),
        (["problem/reference.py", "my candidates/a.py", "a.py"], "'a' is taken"),
        (["problem/reference.py", "my candidates/a.py", "--set", "row=1"], "Did you mean 'rows'?"),
    ],
)
def test_bad_input_is_refused_with_the_cause(tmp_path, arguments, words):
    project = SampleProject(tmp_path)
    write_candidates(project, {"a": ""})
    project.kernelgate("verify", *arguments, *HERE).assert_outcome(2, error=words)
