"""Which parts of a Python file an edit alters."""

import ast
import types

import pytest
from support.paths import REPOSITORY

from kernelgate.run import edits
from kernelgate.run.edits import PythonFileEdit

SOURCE = """import triton
SIZE = 8
@triton.autotune([SIZE])
def first(x):
    if x:
        x += 1
        x += 2
    def inner(): return 1
class Second:
    def method(self): return 2
"""
IN_THE_KERNEL, IN_THE_MODULE = (
    PythonFileEdit(function_lines=frozenset(range(3, 9))),
    PythonFileEdit(changes_module=True),
)


@pytest.mark.parametrize(
    ("old", "new", "edit"),
    [
        ("SIZE = 8", "SIZE = (8)  # why", PythonFileEdit()),
        ("x += 1", "x += 3", IN_THE_KERNEL),
        ("        x += 2", "    x += 2", IN_THE_KERNEL),
        ("return 1", "return 3", IN_THE_KERNEL),
        ("[SIZE]", "[SIZE, triton.Config(4)]", IN_THE_KERNEL),
        ("first(x)", "first(x, y)", IN_THE_KERNEL),
        ("return 2", "return 3", PythonFileEdit(function_lines=frozenset({10}))),
        ("[SIZE]", "configs()", IN_THE_MODULE),
        ("@triton.autotune", "@register", IN_THE_MODULE),
        ("method(self)", "method(self, x=1)", IN_THE_MODULE),
        ("return 2", "'Says two.'; return 2", IN_THE_MODULE),
        ("def method", "def other", IN_THE_MODULE),
        ("SIZE = 8", "SIZE = 9", IN_THE_MODULE),
        ("Second:", "Second(dict):", IN_THE_MODULE),
        ("SIZE = 8", "SIZE = (", IN_THE_MODULE),
    ],
)
def test_what_an_edit_alters(old, new, edit):
    assert edits.compare_versions(SOURCE.encode(), SOURCE.replace(old, new).encode()) == edit


@pytest.mark.parametrize(
    ("old", "new", "first_lines"),
    [
        ("import triton", "import triton, math", []),
        ("class Second:", "LIMIT = 3\ndef third(): return LIMIT\nclass Second:", [10]),
        ("method(self)", "method(self, x=1)", [10]),
        ("x += 1", "x += 3", [3]),
        ("SIZE = 8", "SIZE = 9", [3, 10]),
        ("import triton", "import other as triton", [3, 10]),
    ],
)
def test_additions_alter_no_function_that_was_there(old, new, first_lines):
    altered = edits.list_altered_functions(SOURCE.encode(), SOURCE.replace(old, new).encode())
    assert [span.start for span in altered] == first_lines


def test_moving_every_line_of_real_files_alters_nothing():
    for path in (REPOSITORY / "kernels").rglob("*.py"):
        edit = edits.compare_versions(path.read_bytes(), b"# A comment\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
        assert edit.is_cosmetic


def list_code_lines(code):
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = [(code.co_qualname, code.co_firstlineno)] if code.co_name[0] != "<" or code.co_name == "<lambda>" else []
    return own + [line for inner in nested for line in list_code_lines(inner)]


def test_an_outline_follows_every_definition_of_real_files_into_another_layout():
    for path in (REPOSITORY / "kernels").rglob("*.py"):
        versions = [path.read_bytes(), ast.unparse(ast.parse(path.read_bytes())).encode()]
        before, after = map(edits.outline_source, versions)
        assert before.module.digest == after.module.digest
        moved = before.follow_definitions(after)
        old, new = (list_code_lines(compile(version, path, "exec")) for version in versions)
        for name, line in old:
            assert any((name, new_line) in new for new_line in moved[line]), (path, name)
