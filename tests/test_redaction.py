"""Secrets stay out of every output, and text that is not UTF-8 costs a run none of them."""

import json
import os
import subprocess
import sys

import pytest
from support.commands import environment
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.records.faults import FaultKind

SECRET = "hf_Zq81<&\"'\\/mXw47Lk0PvB"
MARKS = ("Zq81", "Lk0PvB")
LATIN = os.fsdecode(b"caf\xe9")


def cleaned(texts, **variables):
    """In another process, as one never forgets a secret."""
    program = "import json, sys; from kernelgate.redaction import redact_and_escape\n"
    program += "print(json.dumps(redact_and_escape(json.load(sys.stdin))))"
    command = [sys.executable, "-c", program]
    return json.loads(subprocess.check_output(command, input=json.dumps(texts).encode(), env=environment(**variables)))


def test_a_secret_is_hidden_however_it_is_quoted_or_cut():
    texts = {
        f"--token {SECRET} failed": "--token *** failed",
        json.dumps([SECRET]): '["***"]',
        repr(SECRET): "'***'",
        f"it ends in {SECRET[:7]}": "it ends in ***",
        f"{SECRET[-7:]} began it": "*** began it",
        f"assert '{SECRET[:7]}...{SECRET[-7:]}' == 1": "assert '***...***' == 1",
        "at https://me:pw@example.invalid/a": "at https://me:***@example.invalid/a",
    }
    assert cleaned(list(texts), HF_TOKEN=SECRET) == list(texts.values())


def test_settings_and_paths_are_left_alone(tmp_path):
    settings = {"USE_AUTH": "1", "HAS_TOKEN": "true", "MAX_TOKENS": "131072", "SECRET_SCAN": "disabled"}
    settings |= {"TOKENIZERS_PARALLELISM": "serial", "KEY_FILE": str(tmp_path), "KEYBOARD": "dvorak"}
    texts = [*settings.values(), "kernelgate gate --base main"]
    assert cleaned(texts, **settings, CI_SECRET="kernelgate-deploy-key") == texts


def everything_written(finished, *folders):
    files = [path for folder in (finished.out, *folders) for path in folder.rglob("*") if path.is_file()]
    return "".join([finished.stdout, finished.stderr, *(path.read_text() for path in files)])


def test_what_a_build_and_a_kernel_print_reaches_no_output(tmp_path):
    build = "build = 'printenv HF_TOKEN; printf \"caf\\351\"; false'\n"
    project = FakeDeviceProject(tmp_path / "project", {MANIFEST: build + operator_entry()})
    project.commit()
    project.change(
        {"mine/double.py": kernel_source(cost="raise ValueError(os.environ['HF_TOKEN'])", before="import os")}
    )
    project.variables |= {"HF_TOKEN": SECRET, "GITHUB_ACTIONS": "true"}
    finished = project.gate("--store", str(tmp_path / "store"))
    written = everything_written(finished, tmp_path / "store")
    finished.assert_outcome(1, fault=FaultKind.EXCEPTION)
    assert "status 1:\n***\ncaf\\xe9" in finished.stdout
    assert "ValueError: ***" in (finished.out / "junit.xml").read_text()
    assert not [mark for mark in MARKS if mark in written]


@pytest.mark.parametrize(
    ("flag", "url"),
    [
        ("--store", "nosuch://KEY:a/Zq81+b#Lk0PvB@bucket/runs"),
        ("--store", "nosuch://bucket/runs?a=1&sig=Zq81%2FLk0PvB"),
        ("--store", "nosuch://Zq81Lk0PvB@bucket/runs"),
        ("--address", "me:Zq81/Lk0PvB@no port"),
        ("--stoer", "nosuch://bucket/runs?sig=Zq81Lk0PvB"),
    ],
)
def test_credentials_in_a_url_are_not_repeated(tmp_path, flag, url):
    finished = SampleProject(tmp_path, sample_entry("a", "double")).kernelgate("correctness", flag, url)
    assert (finished.code, "***" in finished.stderr) == (2, True)
    assert not [mark for mark in MARKS if mark in everything_written(finished)]


def test_a_stored_secret_is_not_shown_by_later_commands(tmp_path):
    project = FakeDeviceProject(
        tmp_path / "project", {"mine/double.py": kernel_source(cost="raise ValueError('Zq81Lk0PvB')")}
    )
    project.kernelgate("correctness").assert_outcome(1, fault=FaultKind.EXCEPTION)
    shown = project.run_verbatim("history", "double/n:100", API_KEY="Zq81Lk0PvB")
    assert project.run_verbatim("dashboard", "--out", tmp_path / "site", API_KEY="Zq81Lk0PvB").returncode == 0
    pages = "".join(path.read_text() for path in (tmp_path / "site").rglob("*") if path.is_file())
    assert "ValueError: ***" in pages
    assert "Zq81" not in pages + shown.stdout


FAILING = """
import os
def test_it(monkeypatch):
    monkeypatch.setenv("WORKER_TOKEN", "Zq" + "81Lk0" + "PvB")
    print(os.environ["WORKER_TOKEN"])
    raise ValueError(os.environ["WORKER_TOKEN"] + os.fsdecode(b" caf\\xe9"))
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_tests_own_secret_and_bytes_that_are_not_utf8_leave_the_reports_whole(tmp_path, workers):
    project = SampleProject(tmp_path / "project", 'tests = ["tests"]\n' + sample_entry("a", "double"))
    project.write("tests/test_failing.py", FAILING)
    project.write(f"{LATIN}.txt", "")
    project.commit()
    project.git("checkout", "-q", "-b", LATIN)
    project.git("-c", "i18n.commitEncoding=latin1", "commit", "-q", "--allow-empty", "-m", LATIN)
    finished = project.kernelgate("correctness", "--quick", "--workers", workers)
    assert finished.code == 1, finished
    for name in ("run.json", "summary.md", "report.html", "junit.xml"):
        assert "ValueError: *** caf\\" in (finished.out / name).read_text()
    assert "Zq81" not in everything_written(finished, project.root / ".kernelgate/history")


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_gate_judges_files_whose_names_are_not_utf8(tmp_path, workers):
    project = SampleProject(tmp_path / "project", 'tests = ["tests"]\n' + sample_entry("a", "double"))
    project.write(f"tests/test_{LATIN}.py", "def test_it(): pass")
    project.write("pytest.ini", "[pytest]\naddopts = -p no:cacheprovider")  # which cannot store such a name
    project.commit()
    project.git("tag", LATIN)
    project.write(f"tests/test_{LATIN}.py", "def test_it(): assert 0")
    finished = project.kernelgate("gate", "--base", "main", "--workers", workers)
    assert finished.code == 1, finished
    assert "test_caf\\udce9.py" in (finished.out / "junit.xml").read_text()
