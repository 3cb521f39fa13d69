"""`kernelgate perf`, with and without a stored baseline."""

import json
import sys
from types import SimpleNamespace

import pytest
from support.commands import needs_gpu
from support.projects import SampleProject, sample_entry

PEERS = 'peers = { torch = "doubling:double", absent = "not_installed:double", crashing = "doubling:crashes" }'


def manifest(memory="sound", wrapper="sound", large="sleeps", gone=True):
    entries = [
        sample_entry("steady", "sound", perf="grid = { n = [1024, 65536] }"),
        sample_entry("memory", memory),
        sample_entry("wrapper", wrapper),
        sample_entry("large", large),
    ]
    return "".join(entries + [sample_entry("gone", "sound")] * gone)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A baseline is accepted, then three kernels change and one leaves."""
    project = SampleProject(tmp_path_factory.mktemp("perf"), manifest())
    path = project.root / "ci/baselines/cpu.host-clock.json"
    accepted = project.kernelgate("perf", "--accept", "--workers", "0")
    stored = path.read_text()
    project.write("suites/manifest.toml", manifest("doubles_memory", "sleeps", "wrong_when_large", gone=False))
    changed = project.kernelgate("perf", "-v")
    return SimpleNamespace(project=project, path=path, accepted=accepted, stored=stored, changed=changed)


def test_regressions_exit_1_and_are_named(story):
    assert story.accepted.code == 0
    assert story.changed.code == 1
    memory, wrapper = story.changed.result("memory"), story.changed.result("wrapper")
    assert (memory["verdict"], wrapper["verdict"]) == ("regressed", "regressed")
    assert "peak memory 256 KiB → 512 KiB" in memory["message"]
    assert "wall time" in wrapper["message"]
    assert [each["verdict"] for each in story.changed.results("steady")] == ["unchanged"] * 2
    assert "confirming in fresh processes" in story.changed.stdout


def test_the_closing_table_puts_regressions_first(story):
    rows = story.changed.stdout.partition("───\n")[2].split("\n\n")[0].splitlines()
    assert [row.partition("(")[0].split() for row in rows[:3]] == [
        ["regressed", "wrapper"],
        ["regressed", "memory"],
        ["unchanged", "steady"],
    ]


def test_a_kernel_that_got_fast_by_going_wrong_fails(story):
    assert story.changed.result("large")["verdict"] == "failed"
    assert "wrong at this size" in story.changed.result("large")["message"]


def test_only_accept_writes_the_baseline_and_it_merges(story):
    assert story.changed.result("gone")["verdict"] == "missing"
    assert story.path.read_text() == story.stored
    finished = story.project.kernelgate("perf", "--accept", "--op", "memory", "--workers", "0")
    assert finished.code == 0
    assert "0 added, 1 replaced, 0 dropped" in finished.stdout
    assert "accepted: peak memory 256 KiB → 512 KiB" in finished.stdout
    assert story.path.read_text() == story.stored
    own = json.loads(story.path.with_name("cpu.host-clock.memory.json").read_text())["cases"]
    assert {case: line["metrics"]["peak_bytes"] // 1024 for case, line in own.items()} == {
        "memory/n:65536/forward": 512
    }


def test_benchmark_json_holds_the_measured_samples(story):
    benchmarks = json.loads((story.changed.out / "benchmark.json").read_text())["benchmarks"]
    stats = {each["name"]: each["stats"] for each in benchmarks}
    result = story.changed.result("wrapper")
    assert stats[result["id"]]["median"] * 1e6 == pytest.approx(result["measurement"]["metrics"]["wall_us"]["p50"])
    assert stats[result["id"]]["min"] > 0.02


def test_every_run_goes_to_the_history(story):
    history = [json.loads(path.read_text()) for path in (story.project.root / ".kernelgate/history").iterdir()]
    assert story.accepted.run in history
    assert story.changed.run in history


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    entries = [
        sample_entry("peered", "sound", more=PEERS),
        sample_entry("gradients", "double", perf="grid = { n = 65536, grad = true }"),
        sample_entry("no_gradients", "sound", perf='grid = { n = 8 }\nmodes = ["backward"]'),
        sample_entry("in_place", "double_in_place", reference="double_in_place", more='mutates = ["x"]'),
        sample_entry("set_up", "slow_to_set_up").replace(
            '"doubling:slow_to_set_up"', '{ setup = "doubling:slow_to_set_up" }'
        ),
    ]
    return SampleProject(tmp_path_factory.mktemp("first"), "".join(entries)).kernelgate("perf")


def test_a_peer_that_cannot_run_is_skipped_with_the_reason(first_run):
    result = first_run.result("peered")
    assert result["verdict"] == "new"
    assert result["peers"]["torch"]["measurement"]["metrics"]["peak_bytes"]["p50"] >= 256 << 10
    assert "not_installed" in result["peers"]["absent"]["skipped"]
    assert "SIGSEGV" in result["peers"]["crashing"]["skipped"]


def test_each_mode_counts_its_own_memory(first_run):
    peaks = {each["mode"]: each["measurement"]["metrics"]["peak_bytes"] for each in first_run.results("gradients")}
    assert {mode: round(peak["p80"] / (256 << 10)) for mode, peak in peaks.items()} == {
        "forward": 1,
        "backward": 1,
        "full": 2,
    }


def test_a_mode_that_was_asked_for_and_does_not_apply_is_an_error(first_run):
    first_run.assert_outcome(3, reason="no_gradients")
    assert "no backward pass" in first_run.result("no_gradients")["message"]


def test_set_up_and_restoring_inputs_are_done_and_not_timed(first_run):
    assert first_run.result("in_place")["verdict"] == "new"
    assert first_run.result("set_up")["measurement"]["metrics"]["wall_us"]["p50"] < 100_000


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--require-baseline"], 3)])
def test_without_a_baseline(tmp_path, flags, code):
    finished = SampleProject(tmp_path, sample_entry("sound", "sound")).kernelgate("perf", "--workers", "0", *flags)
    assert (finished.code, finished.result("sound")["verdict"]) == (code, "new")
    assert "no baseline for cpu" in finished.stdout


def test_a_damaged_baseline_is_named_and_not_overwritten(tmp_path):
    project = SampleProject(tmp_path, sample_entry("sound", "sound"))
    project.write("ci/baselines/cpu.host-clock.json", "<<<<<<< HEAD\n")
    finished = project.kernelgate("perf", "--accept", "--workers", "0")
    assert finished.code == 2
    assert "cpu.host-clock.json: is damaged" in finished.stderr
    assert (tmp_path / "ci/baselines/cpu.host-clock.json").read_text() == "<<<<<<< HEAD\n"


@needs_gpu
def test_cupti_counts_syncs_and_side_streams_but_not_the_host(tmp_path):
    large = 'grid = { n = 16777216 }\nmodes = ["forward"]'
    entries = [
        sample_entry(name, name, perf=large) for name in ("double", "on_a_side_stream", "sound", "syncs", "sleeps")
    ]
    finished = SampleProject(tmp_path, "".join(entries)).kernelgate("perf", "--workers", "0", device="cuda")
    metrics = {
        each["op"]: {k: v["p50"] for k, v in each["measurement"]["metrics"].items()} for each in finished.run["results"]
    }
    assert finished.run["environment"]["method"] == "cupti"
    assert (metrics["sound"]["launches"], metrics["sound"]["syncs"], metrics["syncs"]["syncs"]) == (1, 0, 1)
    assert metrics["sound"]["peak_bytes"] == 64 << 20
    assert metrics["on_a_side_stream"]["device_us"] == pytest.approx(metrics["double"]["device_us"], rel=0.1)
    assert metrics["sleeps"]["device_us"] == pytest.approx(metrics["sound"]["device_us"], rel=0.1)
    assert metrics["sleeps"]["wall_us"] > 20_000


NOTING_PEERS = """
import os, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[])
@triton.jit
def _nothing(x, BLOCK: tl.constexpr): pass

def plain(x, name="plain"):
    with open(f"{name}-{len(x)}.log", "a") as log: print(os.getpid(), file=log)
    return 2 * x

def tuned(x):
    _nothing[(1,)](x)
    return plain(x, "tuned")
"""
# Without a GPU, nothing is compiled ahead.
AS_WITH_A_GPU = (
    "import sys, kernelgate.cli, kernelgate.run.peers as peers; peers.should_compile_ahead = lambda _: True;"
    "sys.exit(kernelgate.cli.main(sys.argv[sys.argv.index('perf'):]))"
)


def test_a_peer_is_timed_in_the_process_that_compiled_it_unless_it_was_tuned_there(tmp_path):
    peers = 'peers = { plain = "noting:plain", tuned = "noting:tuned" }'
    grid = 'grid = { n = [1, 2, 3, 4] }\nmodes = ["forward"]'
    project = SampleProject(tmp_path, sample_entry("peered", "sound", more=peers, perf=grid))
    project.write("noting.py", NOTING_PEERS)
    finished = project.kernelgate("perf", "--workers", "2", prefix=[sys.executable, "-P", "-c", AS_WITH_A_GPU])
    measured = [
        name
        for result in finished.results("peered")
        for name in result["peers"]
        if "measurement" in result["peers"][name]
    ]
    assert (finished.code, measured) == (0, ["plain", "tuned"] * 4)
    processes = {log.stem: len(set(log.read_text().split())) for log in tmp_path.glob("*.log")}
    assert processes == {f"{name}-{n}": count for name, count in (("plain", 1), ("tuned", 2)) for n in (1, 2, 3, 4)}
