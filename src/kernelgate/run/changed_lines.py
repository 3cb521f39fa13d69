"""Finds the statements of functions that a change adds or edits.

Comments, docstrings, layout, renaming and moving change nothing, and statements that only raise owe nothing.
"""

import ast
import copy
import difflib
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..records.plan import ChangedLine
from ..records.result import Reason

_Def = ast.FunctionDef | ast.AsyncFunctionDef
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_ASSERTIONS = ("static_assert", "device_assert")
_LONGEST_TEXT = 120


@dataclass(frozen=True)
class _Function:
    path: str
    # With those of the classes and functions around it.
    name: str
    node: _Def
    is_kernel: bool

    @cached_property
    def shape(self) -> str:
        """Its syntax, with a number in place of its own name and of each of its variables."""
        node = copy.deepcopy(self.node)
        node.name = ""
        if ast.get_docstring(node) is not None:
            del node.body[0]
        numbers: dict[str, str] = {}
        for part in ast.walk(node):
            if isinstance(part, ast.arg):
                part.arg = numbers.setdefault(part.arg, str(len(numbers)))
            elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                numbers.setdefault(part.id, str(len(numbers)))
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                part.id = numbers.get(part.id, part.id)
        return ast.dump(node)


def changed_lines(
    before: Path, after: Path, paths: Iterable[str], wrappers: Mapping[str, Collection[int]]
) -> list[ChangedLine]:
    """Compare the kernels in these files of two copies of a project, and the `wrappers`, given by their first lines."""
    python = sorted(path for path in paths if path.endswith(".py"))
    old, new = (_functions(root, python) for root in (before, after))
    earlier = _earlier_versions(old, new)
    _rename_calls(old, {was.node.name: now.node.name for now, was in earlier.items() if was.name != now.name})

    lines = []
    for function in new:
        first_line = min(node.lineno for node in (function.node, *function.node.decorator_list))
        if not function.is_kernel and first_line not in wrappers.get(function.path, ()):
            continue
        previous = earlier.get(function)
        if previous and previous.is_kernel != function.is_kernel:
            previous = None
        if previous and previous.shape == function.shape:
            continue
        statements = list(_changed_in(previous.node.body if previous else [], function.node.body))
        if previous and _header(previous.node) != _header(function.node):
            statements += _owing(function.node.body)[:1]
        source = (after / function.path).read_bytes().splitlines()
        lines += [_line_of(function, statement, source) for statement in statements]
    return sorted(set(lines), key=lambda line: (line.path, line.first, line.column))


def kernel_lines(root: Path, paths: Iterable[str]) -> dict[tuple[str, str], list[ChangedLine]]:
    """List all the statements of the kernels in these files, by each kernel's file and name."""
    lines = {}
    for function in _functions(root, (path for path in paths if path.endswith(".py"))):
        if function.is_kernel:
            source = (root / function.path).read_bytes().splitlines()
            statements = _changed_in([], function.node.body)
            lines[function.path, function.node.name] = [_line_of(function, each, source) for each in statements]
    return lines


def _functions(root: Path, paths: Iterable[str]) -> list[_Function]:
    functions = []
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse((root / path).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):  # whatever imports it will say so
            continue
        kernels = _kernels_in(module)
        functions += [_Function(path, name, node, node in kernels) for name, node in _definitions(module, "")]
    return functions


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, _Def]]:
    for child in ast.iter_child_nodes(node):
        name = f"{prefix}.{child.name}" if isinstance(child, _Def | ast.ClassDef) else prefix
        if isinstance(child, _Def):
            yield name, child
        yield from _definitions(child, name)


def _kernels_in(module: ast.Module) -> set[_Def]:
    """Find the functions to which a `jit` is applied, as a decorator or by a call, in a file that imports Triton."""
    nodes = list(ast.walk(module))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    aliases = [alias for node in imports for alias in node.names]
    imported = " ".join(ast.unparse(node) for node in imports)
    if "triton" not in imported and not any((alias.asname or alias.name) in ("tl", "gl") for alias in aliases):
        return set()
    jit_aliases = {alias.asname for alias in aliases if alias.name == "jit"}

    def is_jit(expression: ast.expr) -> bool:
        name = ast.unparse(expression).partition("(")[0]
        return name in jit_aliases or (name.endswith("jit") and not name.startswith(("torch.", "jax.", "numba.")))

    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args and is_jit(node.func)]
    passed = {ast.unparse(call.args[0]) for call in calls}
    functions = [node for node in nodes if isinstance(node, _Def)]
    return {node for node in functions if node.name in passed or any(map(is_jit, node.decorator_list))}


def _earlier_versions(old: list[_Function], new: list[_Function]) -> dict[_Function, _Function]:
    """Pair each function with the one that had its place, or with one that is gone and had its shape or its name."""
    pairs: dict[_Function, _Function] = {}
    for key in (
        lambda function: (function.path, function.name),
        lambda function: function.shape,
        lambda function: function.name,
    ):
        taken = set(pairs.values())
        unpaired: dict[object, list[_Function]] = {}
        for function in old:
            if function not in taken:
                unpaired.setdefault(key(function), []).append(function)
        for function in new:
            if function not in pairs and unpaired.get(key(function)):
                pairs[function] = unpaired[key(function)].pop(0)
    return pairs


def _rename_calls(functions: list[_Function], renamed: Mapping[str, str]) -> None:
    """Give renamed functions their new names in the old code, so that their callers do not count as changed."""
    if not renamed:
        return
    for function in functions:
        vars(function).pop("shape", None)
        for node in ast.walk(function.node):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
            elif isinstance(node, ast.Attribute):
                node.attr = renamed.get(node.attr, node.attr)


def _changed_in(old: list[ast.stmt], new: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of a block that differ, and for one that is gone, its neighbour."""
    old, new = _owing(old), _owing(new)
    matcher = difflib.SequenceMatcher(None, list(map(ast.dump, old)), list(map(ast.dump, new)), autojunk=False)
    for edit, old_start, old_stop, start, stop in matcher.get_opcodes():
        if edit == "delete":
            yield from new[start : start + 1] or new[-1:]
        elif edit != "equal":
            replaced = old[old_start:old_stop]
            for statement in new[start:stop]:
                yield from _changed_within(statement, _take_counterpart(statement, replaced))


def _take_counterpart(statement: ast.stmt, candidates: list[ast.stmt]) -> ast.stmt | None:
    """Take out the old statement that a new one most likely is: one with its header, or else one of its kind."""
    alike = [other for other in candidates if type(other) is type(statement)]
    alike.sort(key=lambda other: _header(other) != _header(statement))
    if not alike:
        return None
    candidates.remove(alike[0])
    return alike[0]


def _changed_within(statement: ast.stmt, earlier: ast.stmt | None) -> Iterator[ast.stmt]:
    blocks, old_blocks = _blocks(statement), _blocks(earlier) if earlier else []
    has_lost_a_block = len(list(filter(_owing, blocks))) < len(list(filter(_owing, old_blocks)))
    is_changed = not earlier or _header(earlier) != _header(statement) or has_lost_a_block
    if is_changed and not isinstance(statement, ast.Try):
        yield statement
    for index, block in enumerate(blocks):
        yield from _changed_in(old_blocks[index] if index < len(old_blocks) else [], block)


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [*getattr(statement, "handlers", []), *getattr(statement, "cases", [])]
    own = [getattr(statement, name) for name in ("body", "orelse", "finalbody") if hasattr(statement, name)]
    return own + [clause.body for clause in clauses]


def _header(statement: ast.stmt) -> str:
    """Give a statement's syntax without its blocks."""
    bare = copy.copy(statement)
    for name in _BLOCKS:
        if hasattr(bare, name):
            setattr(bare, name, [])
    return ast.dump(bare)


def _owing(block: list[ast.stmt]) -> list[ast.stmt]:
    """Keep the statements that do something other than raise. A function inside another is compared on its own."""
    kept = []
    for statement in block:
        match statement:
            case ast.Raise() | ast.Assert() | ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Expr(ast.Constant()):
                pass
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(ast.Call(callee)) if ast.unparse(callee).endswith(_ASSERTIONS):
                pass
            case ast.If(body=body, orelse=orelse) if not _owing(body) and not _owing(orelse):
                pass
            case _:
                kept.append(statement)
    return kept


def _line_of(function: _Function, statement: ast.stmt, source: list[bytes]) -> ChangedLine:
    first, text = statement.lineno, source[statement.lineno - 1]
    inner = [block[0].lineno for block in _blocks(statement) if block]
    last = max(first, min(inner) - 1) if inner else statement.end_lineno or first
    column = statement.col_offset if text[: statement.col_offset].strip() else 0
    cause = Reason.KERNEL_NOT_RUN if function.is_kernel else Reason.WRAPPER_NOT_RUN
    words = text.decode(errors="replace").strip()
    if len(words) > _LONGEST_TEXT:
        words = f"{words[:_LONGEST_TEXT]} …"
    return ChangedLine(function.path, first, last, column, words, cause)
