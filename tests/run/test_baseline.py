"""Baselines, output folders and the settings of a process, on the fake device."""

import json

import pytest
from support.fake_device import REFERENCE_SOURCE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

from kernelgate.errors import UsageError
from kernelgate.run.outputs import require_safe_to_overwrite

DOUBLE = "mine/double.py"
TWO = {MANIFEST: operator_entry() + operator_entry("other", kernel="mine.double:double")}


def stored(project):
    files = (json.loads(path.read_text()) for path in project.root.glob("ci/baselines/*.json"))
    return sorted({case.partition("/")[0] for each in files for case in each["cases"]})


@pytest.mark.parametrize(
    ("source", "code"),
    [(kernel_source("x * 3"), 1), (kernel_source(cost="cost(throttled_by='heat')"), 3)],
    ids=["wrong", "throttled"],
)
def test_accept_refuses_and_keeps_the_rest(tmp_path, source, code):
    project = FakeDeviceProject(
        tmp_path / "p",
        {"mine/other.py": source.replace("double", "other"), MANIFEST: operator_entry() + operator_entry("other")},
    )
    assert (project.kernelgate("perf", "--accept").code, stored(project)) == (code, ["double"])


@pytest.mark.parametrize(("microseconds", "code", "ops"), [(100, 3, []), (50_000, 0, ["double"])])
def test_accept_takes_the_power_cap_only_from_a_call_heavy_enough_to_cause_it(tmp_path, microseconds, code, ops):
    project = FakeDeviceProject(
        tmp_path / "p", {DOUBLE: kernel_source(cost=f"cost({microseconds}, throttled_by='its power cap')")}
    )
    finished = project.kernelgate("perf", "--accept")
    assert (finished.code, stored(project), "power cap" in finished.stdout) == (code, ops, True)


def test_accept_keeps_the_card_after_resume(tmp_path):
    stops = f"import pathlib\nSTOP = pathlib.Path({str(tmp_path / 'stop')!r})"
    has_a_result = "len(STOP.with_name('out').joinpath('journal.jsonl').read_text().splitlines()) > 1"
    source = kernel_source(cost=f"if STOP.exists() and {has_a_result}: raise KeyboardInterrupt", before=stops)
    project = FakeDeviceProject(
        tmp_path / "p", {DOUBLE: source, MANIFEST: operator_entry(perf="grid.n = [1, 2]\nmodes = 'forward'")}
    )
    (tmp_path / "stop").touch()
    assert project.kernelgate("perf", "--accept", out=tmp_path / "out").code == 130
    (tmp_path / "stop").unlink()
    assert "Resumed: 1 results" in project.kernelgate("perf", "--accept", "--resume", out=tmp_path / "out").stdout
    [path] = project.root.glob("ci/baselines/*.json")
    baseline = json.loads(path.read_text())
    assert [baseline["sources"][line["source"]]["card"] for line in baseline["cases"].values()] == ["card"] * 2


def test_each_manifest_keeps_its_own_cases(tmp_path):
    project = FakeDeviceProject(
        tmp_path / "p", {"suites/second.toml": operator_entry("other", kernel="mine.double:double")}
    )
    for flags in ([], ["--manifest", "suites/second.toml"], []):
        project.kernelgate("perf", "--accept", *flags)
    assert stored(project) == ["double", "other"]
    for flags in ([], ["--manifest", "suites/second.toml"]):
        assert [it["verdict"] for it in project.kernelgate("perf", *flags).run["results"]] == ["unchanged"]


def test_branches_that_accept_different_operators_merge(tmp_path):
    project = FakeDeviceProject(tmp_path / "p", TWO)
    project.kernelgate("perf", "--accept")
    project.change({DOUBLE: kernel_source(cost="cost(200)")})
    project.commit()
    for op in ("double", "other"):
        project.git("checkout", "-q", "-b", op, "main")
        project.kernelgate("perf", "--accept", "--op", op)
        project.commit()
    project.git("merge", "-q", "double", "-m", "Merge")
    assert [it["verdict"] for it in project.kernelgate("perf").run["results"]] == ["unchanged"] * 2
    project.kernelgate("perf", "--accept")
    assert len(list(project.root.glob("ci/baselines/*"))) == 1


def test_a_damaged_baseline_at_the_base_does_not_stop_its_repair(tmp_path):
    project = FakeDeviceProject(tmp_path / "p", {"ci/baselines/fake.scripted.json": "<<<<<<<"})
    project.commit()
    project.change({"ci/baselines/fake.scripted.json": None, DOUBLE: kernel_source("x * 2")})
    finished = project.gate()
    assert (finished.code, "baseline is not used" in finished.stdout) == (0, True)


def test_out_replaces_only_its_own_files(tmp_path):
    project, out = FakeDeviceProject(tmp_path / "p"), tmp_path / "docs"
    assert [project.kernelgate("perf", out=out).code for _ in range(2)] == [0, 0]
    names = [path.name for path in out.iterdir()]
    assert len(names) == 5
    assert (project.kernelgate("perf", "-k", "nothing", out=out).code, (out / "run.json").exists()) == (2, True)
    (out / "benchmark.json").write_text("{}")
    assert (project.kernelgate("correctness", out=out).code, project.kernelgate("perf", out=out).code) == (0, 2)
    assert (out / "benchmark.json").read_text() == "{}"
    for name in names:
        (out / name).write_text("mine")
        with pytest.raises(UsageError, match=name):
            require_safe_to_overwrite(out, [name])


LEFT_BEHIND = {
    "os.environ['LEFT'] = '1'": "'LEFT' in os.environ",
    "os.chdir('/')": "os.getcwd() == '/'",
    "torch.set_default_dtype(torch.float64)": "torch.empty(1).dtype == torch.float64",
    "torch.set_default_device('meta')": "torch.empty(1).is_meta",
    "torch.backends.cudnn.benchmark = True": "torch.backends.cudnn.benchmark",
    "torch.backends.cuda.enable_flash_sdp(False)": "not torch.backends.cuda.flash_sdp_enabled()",
    "torch.use_deterministic_algorithms(True)": "torch.are_deterministic_algorithms_enabled()",
    "torch.set_flush_denormal(True)": "__import__('sys').float_info.min / 2 == 0",
    "torch.set_grad_enabled(False)": "not torch.is_grad_enabled()",
    "torch.set_autocast_enabled('cpu', True)": "torch.is_autocast_enabled('cpu')",
    "torch.set_float32_matmul_precision('medium')": "torch.get_float32_matmul_precision() != 'highest'",
    "torch.backends.fp32_precision = 'tf32'": "torch.backends.cudnn.allow_tf32",
    "torch.backends.disable_global_flags()": "torch.backends.flags_frozen()",
}


@pytest.mark.parametrize("when", ["on import", "in a call"])
def test_no_case_sees_what_another_left(tmp_path, when):
    files, manifest = {}, ""
    for index, (change, is_seen) in enumerate(LEFT_BEHIND.items()):
        place = {"before": f"import os\n{change}"} if when == "on import" else {"before": "import os", "cost": change}
        files[f"mine/a{index}.py"] = kernel_source(name=f"a{index}", **place)
        files[f"mine/b{index}.py"] = kernel_source(name=f"b{index}", cost=f"assert not ({is_seen})", before="import os")
        manifest += operator_entry(f"a{index}") + operator_entry(f"b{index}")
    finished = FakeDeviceProject(tmp_path / "p", files | {MANIFEST: manifest}).kernelgate("correctness", "--quick")
    assert [it["message"] for it in finished.run["results"] if it["op"][0] == "b"] == [""] * len(LEFT_BEHIND)


def test_what_a_module_set_on_import_holds_for_each_operator_that_imports_it(tmp_path):
    files = {"mine/setup.py": "import os\nos.environ['FACTOR'] = '2'"}
    for op in ("double", "other"):
        files[f"mine/{op}.py"] = kernel_source(
            "x * int(os.environ['FACTOR'])", name=op, before="import os\nfrom . import setup"
        )
    files[MANIFEST] = operator_entry(correctness="grid.n = [1, 2]") + operator_entry("other")
    project = FakeDeviceProject(tmp_path / "p", files)
    project.commit()
    assert {it["verdict"] for it in project.gate().run["results"]} == {"passed", "unchanged"}


def test_a_peer_cannot_touch_the_kernels_figures(tmp_path):
    files = {"mine/peer.py": kernel_source(before="from . import double as ours\nours.US = 121")}
    files[DOUBLE] = kernel_source(cost="cost(US)", before="US = 100")
    files[MANIFEST] = operator_entry(more='peers.rival = "mine.peer:double"', perf="grid.n = [1, 2]")
    results = FakeDeviceProject(tmp_path / "p", files).kernelgate("perf").run["results"]
    assert [it["measurement"]["metrics"]["device_us"]["p50"] for it in results] == [100, 100]
    assert all("measurement" in it["peers"]["rival"] for it in results)


HOLDER = "class Stats:\n    __slots__ = ('lse',)\n    def __init__(self, lse): self.lse = lse\n"


@pytest.mark.parametrize(
    ("files", "code", "words"),
    [
        (
            {MANIFEST: operator_entry(correctness="grid.n = 0"), DOUBLE: kernel_source("x * 3")},
            3,
            "every result of double is empty",
        ),
        (
            {"mine/plain.py": REFERENCE_SOURCE.replace("device=device)", "device=device).to_sparse()")},
            3,
            "cannot copy sparse",
        ),
        (
            {"mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "__import__('pytest').importorskip('absent')")},
            3,
            "reference skipped it",
        ),
        (
            {
                "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 2, Stats(x)") + HOLDER,
                DOUBLE: kernel_source("x * 2, Stats(-x)", before=HOLDER),
            },
            1,
            "output[1].lse",
        ),
        (
            {
                "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 2, x.numpy()"),
                DOUBLE: kernel_source("x * 2, -x.numpy()"),
            },
            1,
            "output[1] is off",
        ),
    ],
    ids=["only empty", "sparse", "importorskip", "an object", "an array"],
)
def test_what_was_not_judged_is_not_green(tmp_path, files, code, words):
    finished = FakeDeviceProject(tmp_path / "p", files).kernelgate("correctness", "--quick")
    assert (finished.code, words in finished.stdout) == (code, True), finished.stdout
