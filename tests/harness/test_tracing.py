"""Which lines a line watcher reports. `nox -s newer_python` runs this file with Python 3.12 too."""

import sys
import threading
from contextlib import closing

import pytest

from kernelgate.harness.tracing import make_line_watcher


def branch(is_taken, inside=lambda: None):
    inside()
    if is_taken:
        return "taken"
    return "not taken"


def two_steps():
    yield "first"
    yield "second"


def watch(function, lines):
    """Return a watcher that adds to `lines` the lines of one function, counted from its `def`."""

    def note(code, line_number):
        lines.append(line_number - code.co_firstlineno)

    return closing(make_line_watcher(lambda code: code is function.__code__, note))


def test_each_run_of_a_watched_line_is_reported_and_no_other():
    lines = []
    with watch(branch, lines) as watcher:
        branch(False)
        watcher.start()
        branch(True)
        list(two_steps())
        branch(True)
        watcher.stop()
        branch(False)
        watcher.start()
        branch(False)
    branch(True)
    assert lines == [1, 2, 3, 1, 2, 3, 1, 2, 4]


def test_a_function_is_still_watched_after_a_pause_inside_it():
    lines = []
    with watch(branch, lines) as watcher:
        watcher.start()
        branch(True, inside=lambda: (watcher.stop(), branch(False), watcher.start()))
    assert lines == [1, 2, 3]


def test_a_function_that_one_watcher_passed_over_is_seen_by_the_next():
    lines = []
    for function in (two_steps, branch, two_steps):
        with watch(function, lines) as watcher:
            watcher.start()
            branch(True)
    assert lines == [1, 2, 3]


def test_a_generator_that_began_earlier_is_watched_when_it_resumes():
    lines, steps = [], two_steps()
    next(steps)
    with watch(two_steps, lines) as watcher:
        watcher.start()
        next(steps)
    assert lines == [2]


def test_another_thread_is_not_reported_and_hides_nothing():
    lines = []
    with watch(branch, lines) as watcher:
        watcher.start()
        thread = threading.Thread(target=branch, args=[False])
        thread.start()
        thread.join()
        branch(True)
    assert lines == [1, 2, 3]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.11 shows a trace function every call")
def test_a_function_that_is_not_watched_is_looked_at_once():
    asked = []
    with closing(make_line_watcher(asked.append, print)) as watcher:
        watcher.start()
        for _ in range(100):
            branch(True)
    assert asked.count(branch.__code__) == 1
