"""A gate does not trace again what an earlier one traced, unless an edit may have changed it."""

import re
import shutil

import pytest
from support.fake_device import DOUBLE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST
from support.stories import HARMLESS, WRONG

from kernelgate.records.faults import FaultKind

# Only a call shows which helper `other` uses, since their names are computed.
HELPERS = """
import os, sys
def unused(x):
    return x
def first(x):
    return x * 2
def second(x):
    return 2 * x
def choose():
    return 'tsrif'[::-1]
def call(x):
    return sys._getframe().f_globals[choose()](x)
"""
TEST = "from mine import helpers\ndef test_unused():\n    assert helpers.unused(1) == 1\n"
UNTRACEABLE_TEST = TEST.replace("helpers.unused", "getattr(helpers, 'desunu'[::-1])")
FILES = {
    "mine/helpers.py": HELPERS,
    "mine/other.py": kernel_source("call(x)", name="other", before="from .helpers import call"),
    MANIFEST: operator_entry(perf="") + operator_entry("other", perf=""),
}


def open_warm_project(tmp_path, files=FILES, flags=()):
    """Return a project in which a gate for a harmless change has traced `other`, after that change has landed."""
    project = FakeDeviceProject(tmp_path / "project", files)
    project.commit()
    project.change({DOUBLE: HARMLESS})
    assert count_traced(project.gate(*flags)) == 1
    project.commit()
    return project


def count_traced(finished, stage="tracing"):
    return sum(map(int, re.findall(rf"^{stage}: (\d+) to do", finished.stdout, re.MULTILINE)))


def list_blocked(finished):
    return {result["op"] for result in finished.run["results"] if result["verdict"] == "failed"}


def test_an_operator_that_no_edit_concerns_is_not_called_again(tmp_path):
    project = open_warm_project(tmp_path)
    project.change({DOUBLE: WRONG})
    finished = project.gate()
    finished.assert_outcome(1, fault=FaultKind.WRONG_VALUES)
    assert (count_traced(finished), finished.result("other")["not_affected"]) == (0, True)


def test_a_kept_footprint_follows_its_functions_when_their_lines_move(tmp_path):
    project = open_warm_project(tmp_path)
    # `unused` now covers the lines that `first` had.
    project.edit("mine/helpers.py", "    return x\n", "    x = x\n    x = x\n    x = x\n    return x\n")
    finished = project.gate()
    assert (finished.code, finished.result("other")["not_affected"]) == (0, True)
    assert count_traced(finished) == 1  # `double`, for the first time
    project.commit()
    project.edit("mine/helpers.py", "x * 2", "x * 3")
    assert list_blocked(project.gate()) == {"other"}


SECOND = "'dnoces'[::-1]"
REROUTINGS = {
    "a function that it ran": ({}, {"mine/helpers.py": HELPERS.replace("'tsrif'[::-1]", SECOND)}),
    "a statement of a module": ({}, {"mine/helpers.py": HELPERS + "first = second\n"}),
    "a function that runs on import": (
        {"mine/helpers.py": HELPERS + "def set_up():\n    pass\nset_up()\n"},
        {"mine/helpers.py": HELPERS + "def set_up():\n    global first\n    first = second\nset_up()\n"},
    ),
    "a file that it reads": (
        {"mine/helpers.py": HELPERS.replace("'tsrif'[::-1]", "open('name.md').read()"), "name.md": "first"},
        {"name.md": "second"},
    ),
    "a new file": (
        {"mine/helpers.py": HELPERS + "try:\n    from .newer import choose\nexcept ImportError:\n    pass\n"},
        {"mine/newer.py": f"def choose():\n    return {SECOND}\n"},
    ),
}


@pytest.mark.parametrize("name", REROUTINGS)
def test_an_operator_is_traced_again_after_an_edit_that_no_gate_saw(tmp_path, name):
    base, rerouting = REROUTINGS[name]
    project = open_warm_project(tmp_path, FILES | base)
    project.change(rerouting)
    project.commit()
    project.edit("mine/helpers.py", "2 * x", "3 * x")
    assert list_blocked(project.gate()) == {"other"}


def test_another_environment_is_traced_apart(tmp_path):
    by_variable = HELPERS.replace("'tsrif'[::-1]", "os.environ.get('HELPER', 'tsrif'[::-1])")
    project = open_warm_project(tmp_path, FILES | {"mine/helpers.py": by_variable})
    project.variables["HELPER"] = "second"
    project.edit("mine/helpers.py", "2 * x", "3 * x")
    assert list_blocked(project.gate()) == {"other"}


def test_a_test_file_is_traced_again_only_after_it_or_a_conftest_is_edited(tmp_path):
    tests = {"tests/test_a.py": TEST, "tests/test_b.py": UNTRACEABLE_TEST, "tests/conftest.py": ""}
    project = open_warm_project(tmp_path, FILES | tests | {MANIFEST: 'tests = ["tests"]\n' + FILES[MANIFEST]})

    def gate_after(landed):
        """Return how many test files a harmless change traces and runs, once other edits have landed."""
        project.change(landed | {DOUBLE: kernel_source()})
        project.commit()
        project.change({DOUBLE: HARMLESS})
        finished = project.gate()
        project.commit()
        ran = [result["id"] for result in finished.results("pytest") if not result.get("not_affected")]
        says_why = "(tests/test_b.py may call any code through `getattr`)" in "".join(finished.run["notes"])
        assert says_why == bool(ran)
        return count_traced(finished, "importing") - 2, len(ran)  # the two operators are always imported

    assert gate_after({}) == (0, 1)
    assert gate_after({"tests/conftest.py": "LIMIT = 1\n"}) == (2, 1)
    assert gate_after({"tests/test_a.py": TEST + "LIMIT = 1\n", "tests/test_b.py": TEST}) == (2, 0)


def test_a_fresh_checkout_takes_footprints_from_the_store(tmp_path):
    flags = ("--store", str(tmp_path / "store"))
    project = open_warm_project(tmp_path, flags=flags)
    shutil.rmtree(project.root / ".kernelgate")
    project.root = project.root.rename(tmp_path / "elsewhere")
    project.change({DOUBLE: WRONG})
    assert count_traced(project.gate(*flags)) == 0


def test_a_damaged_record_is_traced_again(tmp_path):
    project = open_warm_project(tmp_path)
    [record] = (project.root / ".kernelgate/cached-traces").iterdir()
    record.write_bytes(record.read_bytes()[:-20])
    project.edit("mine/helpers.py", "x * 2", "x * 3")
    assert list_blocked(project.gate()) == {"other"}
