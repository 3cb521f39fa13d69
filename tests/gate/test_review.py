"""Through the real commands: what a gate leaves out, what it refuses, what it accepts, and why it says so."""

import json
import sys
from functools import partial

import pytest
from support.commands import run_kernelgate
from support.fake_device import accept_entry
from support.projects import SampleProject, sample_entry

PERF = 'grid = { n = 65536 }\nmodes = ["forward"]'
SMALL = 'grid = { n = 100 }\nmodes = ["forward"]'
OWN_MODULE = "from doubling import double, inputs\nfrom doubling import {} as kernel\n"
OTHER_INPUTS = """
import torch
from doubling import double, sound as kernel

def inputs(n, device):
    return {{"x": torch.{}(n)}}
"""
GREEDIER = """
import doubling
from doubling import double, inputs

def kernel(x):
    y = doubling.sound(x)
    return doubling.sound(y / 2)
"""


def own(name, more="", **tables):
    return sample_entry(name, "kernel", module=f"op_{name}", more=more, **(tables or {"perf": PERF}))


def accept(op, what):
    return accept_entry(what, op, reason=f"Meant for {op}")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("review"))
    spent = accept("spent", "up_to = { peak_memory = 5 }")
    slower = ["accepted", "beyond", "spent", "loosened"]
    for name in [*slower, "untouched", "lenient", "trimmed", "waiving", "before"]:
        project.write(f"op_{name}.py", OWN_MODULE.format("sound"))
    for name in ("other_inputs", "tidied"):
        project.write(f"op_{name}.py", OTHER_INPUTS.format("randn"))
    project.write("op_explained.py", OWN_MODULE.format("sound"))
    same = "".join(
        own(name) for name in ("accepted", "beyond", "spent", "untouched", "explained", "other_inputs", "tidied")
    )
    same += own("lenient", "thresholds = { peak_memory = 1.5 }")
    same += sample_entry("flips", "second_config_is_slow", module="tuning", perf=SMALL)
    same += sample_entry("recompiles", "size_is_constexpr", module="tuning", perf=SMALL)
    before = own("loosened") + own("before") + own("waiving", correctness="grid = { n = 4 }")
    project.write("suites/manifest.toml", spent + same + before + own("trimmed", correctness="grid = { n = [1, 2] }"))
    project.commit()
    project.git("checkout", "-q", "--detach")

    for name in [*slower, "lenient"]:
        project.write(f"op_{name}.py", OWN_MODULE.format("doubles_memory"))
    project.write("op_explained.py", GREEDIER)
    project.write("op_other_inputs.py", OTHER_INPUTS.format("randn").replace("(n)", "(n // 2)"))
    project.write("op_tidied.py", OTHER_INPUTS.format("randn") + "UNUSED = 1\n")
    project.edit("tuning.py", "import os\n", "MOVES_EVERY_LINE = 1\nimport os\n")
    entries = spent + accept("trimmed", 'weakens = ["cases"]')
    entries += accept("accepted", "up_to = { peak_memory = 1.2 }") + accept("beyond", "up_to = { peak_memory = 0.5 }")
    after = own("loosened", "thresholds = { peak_memory = 9 }") + own("before").replace("ops.before", "ops.after")
    after += own("waiving", 'waive = [{ check = "memory", reason = "R" }]', correctness="grid = { n = 4 }")
    project.write("suites/manifest.toml", entries + same + after + own("trimmed", correctness="grid = { n = 1 }"))
    return project.kernelgate("gate", "--base", "main", GITHUB_ACTIONS="true")


@pytest.mark.parametrize(
    ("op", "verdict", "words"),
    [
        ("untouched", "skipped", "not affected"),
        ("accepted", "new", "accepted (Meant for accepted): peak memory 256 KiB → 512 KiB"),
        ("beyond", "regressed", "beyond what its [[accept]] entry allows"),
        ("spent", "regressed", "peak memory"),
        ("lenient", "unchanged", ""),
        ("loosened", "regressed", "limit +1.0%"),
        ("explained", "regressed", "what changed: _scale: launches 1 → 2"),
        ("flips", "unchanged", ""),
        ("after", "unchanged", ""),
        ("tidied", "unchanged", ""),
    ],
)
def test_speed_verdicts(finished, op, verdict, words):
    assert finished.result(op, "perf")["verdict"] == verdict
    assert words in finished.result(op, "perf")["message"]


def test_a_weakening_fails_unless_the_change_accepts_it(finished):
    refused = {each["id"] for each in finished.run["results"] if "/weakens:" in each["id"]}
    assert refused == {"loosened/weakens:thresholds", "waiving/weakens:checks", "other_inputs/weakens:inputs"}
    review = "\n".join(finished.run["review"])
    assert "1 case dropped, such as trimmed/n:2. Accepted: Meant for trimmed" in review
    assert "before is renamed to after" in review
    assert "Meant for spent" not in review
    page = (finished.out / "report.html").read_text()
    assert page.index("The gate is weakened") < page.index('id="problems"')


def test_the_base_s_autotune_choice_is_kept(finished):
    assert [config.split(",")[0] for config in finished.result("flips")["measurement"]["tuned"].values()] == [
        "BLOCK=128"
    ]


def test_a_kernel_that_recompiles_for_each_size_is_flagged(finished):
    flagged = [note.split(":")[0] for note in finished.run["notes"] if "compiled again for each new n, since N" in note]
    assert sorted(flagged) == ["flips", "recompiles"]


def test_annotations_are_the_only_lines_that_github_obeys(finished):
    lines = finished.stdout.splitlines()
    token = lines[0].removeprefix("::stop-commands::")
    obeyed = lines[lines.index(f"::{token}::") + 1 :]
    assert all(line.startswith("::error title=") for line in obeyed)
    assert any(
        "title=regressed spent%3A more peak memory" in line
        and "::spent(n=65536) forward%0Apeak memory" in line
        and "%25" in line
        for line in obeyed
    )


@pytest.fixture
def committed(tmp_path):
    project = SampleProject(tmp_path, own("only"))
    project.write("op_only.py", OWN_MODULE.format("sound"))
    project.write("requirements.txt", "triton==3.6.0\n")
    project.commit()
    return project


def test_a_change_to_the_docs_passes_without_running_anything(committed):
    committed.write("README.md", "Words")
    finished = committed.kernelgate("gate", "--base", "main", "--workers", "0")
    assert (finished.code, finished.result("only")["not_affected"]) == (0, True)
    assert (
        committed.kernelgate("gate", "--base", "main", "--workers", "0", "--all").result("only")["verdict"]
        == "unchanged"
    )


def test_when_pins_change_the_base_s_stored_baseline_decides(committed):
    committed.write("requirements.txt", "triton==3.7.1\n")
    committed.gate("--workers", "0").assert_outcome(3, reason="pins_changed")
    committed.kernelgate("perf", "--accept", "--workers", "0")
    path = committed.root / "ci/baselines/cpu.host-clock.json"
    honest, stored = path.read_text(), json.loads(path.read_text())
    stored["cases"]["only/n:65536/forward"]["metrics"]["peak_bytes"] = 1024
    next(iter(stored["sources"].values()))["versions"]["triton"] = "3.0.0"
    path.write_text(json.dumps(stored))
    committed.commit()
    path.write_text(honest)
    committed.write("requirements.txt", "triton==3.9.0\n")
    finished = committed.kernelgate("gate", "--base", "main", "--workers", "0")
    assert finished.result("only")["verdict"] == "regressed"
    assert finished.result("only")["causes"][0] == "it holds 255 KiB more at its peak"
    assert any(cause.startswith("triton 3.0.0 → ") for cause in finished.result("only")["causes"])
    assert "Baselines changed" in finished.run["review"][0]


def test_base_python_runs_the_base(committed, tmp_path_factory):
    python = tmp_path_factory.mktemp("other") / "python"
    python.write_text(f'#!/bin/sh\nOLD_ENVIRONMENT=1 exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    by_environment = (
        "import os\nfrom doubling import *\nkernel = sound if os.getenv('OLD_ENVIRONMENT') else doubles_memory\n"
    )
    committed.write("op_only.py", by_environment)
    committed.commit()
    finished = committed.kernelgate("gate", "--base", "main", "--workers", "0", "--base-python", str(python))
    assert finished.result("only")["verdict"] == "regressed"
    committed.gate("--base-python", "absent").assert_outcome(2, error="absent")


def test_calibrate_gates_identical_code(committed):
    finished = committed.kernelgate("calibrate", "--repeats", "2", "--workers", "0")
    assert (finished.code, finished.run["notes"][0]) == (0, "Of 2 gates of identical code, 0 were red and 0 undecided.")
    assert finished.result("only")["smallest_slowdown"] >= 0.25
    assert "finds" in finished.stdout
    assert "gate 2 of 2: pass" in finished.stdout


def test_compare_two_saved_runs(committed):
    compare = partial(run_kernelgate, "compare")
    first = committed.kernelgate("perf", "--workers", "0").out
    committed.write("op_only.py", GREEDIER)
    second = committed.kernelgate("perf", "--workers", "0").out
    worse = compare(first, second / "run.json", "--out", committed.root / "compared")
    assert worse.returncode == 1
    assert "_scale: launches 1 → 2" in worse.stdout
    assert json.loads((committed.root / "compared/run.json").read_text())["verdict"] == "fail"
    assert compare(second, first).returncode == 0

    elsewhere = committed.root / "elsewhere.json"
    elsewhere.write_text((first / "run.json").read_text().replace('"hardware":"cpu"', '"hardware":"H100"'))
    for paths, words in (
        ([first, elsewhere], "cannot be compared"),
        ([first, committed.root / "requirements.txt"], "is damaged"),
        ([first, second, "--out", second], "would overwrite"),
    ):
        refused = compare(*paths)
        assert (refused.returncode, words in refused.stderr) == (2, True)
