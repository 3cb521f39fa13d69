"""Checks that a project adds, and the sections of the manual that messages name."""

import re
import shutil

import pytest
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.paths import REPOSITORY
from support.projects import MANIFEST

from kernelgate.records.case import BUILT_IN_CHECKS

ROWS_INTERACT = "x * (2 + 3e-7 * (len(x) > 1))"


@pytest.mark.parametrize(
    ("body", "more", "flags", "code", "verdict"),
    [
        ("x * 2", "", [], 0, "passed"),
        (ROWS_INTERACT, "", [], 1, "failed"),
        (ROWS_INTERACT, "", ["--check", "batch-invariance"], 1, "failed"),
        (ROWS_INTERACT, "", ["--check", "layout"], 0, None),
        (ROWS_INTERACT, 'waive = { check = "batch-invariance", reason = "R" }', [], 0, "skipped"),
        (ROWS_INTERACT, 'xfail = { check = "batch-invariance", reason = "R" }', [], 0, "failed"),
    ],
)
def test_the_examples_check_is_run_chosen_and_excused_like_any_other(tmp_path, body, more, flags, code, verdict):
    manifest = '[checks]\nbatch-invariance = "batches:is_batch_invariant"\n' + operator_entry(
        more=more, correctness="grid.n = 8"
    )
    project = FakeDeviceProject(tmp_path / "p", {MANIFEST: manifest, "mine/double.py": kernel_source(body)})
    shutil.copy(REPOSITORY / "examples/own_check/suites/batches.py", project.root)
    finished = project.kernelgate("correctness", *flags)
    verdicts = {each["check"]: each["verdict"] for each in finished.result("double")["findings"]}
    assert (finished.code, verdicts.get("batch-invariance")) == (code, verdict), finished.stdout


@pytest.mark.parametrize(
    ("table", "function", "code", "words"),
    [
        ('layout = "mine.own:f"', "def f(): pass", 2, "no built-in check has"),
        ('a = "mine.own:g"', "def f(): pass", 2, "'g' of 'mine.own:g' does not exist"),
        ('a = "mine.own:f"', "def f(kernl): pass", 2, "Did you mean 'kernel'?"),
        ('a = "mine.own:f"', "def f(): return 'wrong'", 3, "the project's check raised TypeError"),
        ('a = "mine.own:f"', "def f(kernel): kernel(None)", 1, "in the a check, the kernel raised TypeError"),
    ],
)
def test_a_mistake_in_a_projects_check_is_named(tmp_path, table, function, code, words):
    finished = FakeDeviceProject(
        tmp_path / "p", {MANIFEST: f"[checks]\n{table}\n{operator_entry()}", "mine/own.py": function}
    ).kernelgate("correctness")
    assert (finished.code, words in finished.stdout + finished.stderr) == (code, True), finished


def test_each_check_has_the_section_that_its_messages_name():
    headings = re.findall(r"^#+ (.*)", (REPOSITORY / "docs/checks.md").read_text(), re.MULTILINE)
    assert {*BUILT_IN_CHECKS, "your-own-checks"} <= {each.strip("`").lower().replace(" ", "-") for each in headings}
