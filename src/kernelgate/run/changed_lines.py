"""Finds the statements of kernels and their wrappers that a change adds or edits, each of which some case must run.

Comments, docstrings, layout, renaming and moving count as no change. A statement that only raises need not be run.
"""

import ast
import copy
import difflib
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..harness.sites import first_line_number
from ..records.plan import ChangedLine
from ..records.result import Reason

_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_BLOCK_FIELDS = ("body", "orelse", "handlers", "finalbody", "cases")
_ASSERTIONS = ("static_assert", "device_assert")
_MAX_TEXT_LENGTH = 120


@dataclass(frozen=True)
class _ParsedFunction:
    """A parsed function or method in one of the project's files."""

    path: str
    # Qualified by the names of the classes and functions around it.
    name: str
    node: _FunctionNode
    is_kernel: bool

    @cached_property
    def normalized_syntax(self) -> str:
        """The function's dumped syntax without its name and docstring, and with numbers for its variables' names."""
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


def find_changed_lines(
    before: Path, after: Path, paths: Iterable[str], wrappers: Mapping[str, Collection[int]]
) -> list[ChangedLine]:
    """Return a record of each kernel statement that differs between the project folders `before` and `after`.

    Only the files `paths` are compared. Besides Triton kernels, the Python functions in `wrappers` count, such as those
    that launch a kernel. It gives, by file, the first line number of each.
    """
    python_files = sorted(path for path in paths if path.endswith(".py"))
    old_functions = _parse_functions(before, python_files)
    new_functions = _parse_functions(after, python_files)
    old_by_new = _match_functions(old_functions, new_functions)
    renames = {old.node.name: new.node.name for new, old in old_by_new.items() if old.name != new.name}
    _apply_renames(old_functions, renames)

    lines = []
    for function in new_functions:
        if not function.is_kernel and first_line_number(function.node) not in wrappers.get(function.path, ()):
            continue
        statements = _diff_function(old_by_new.get(function), function)
        if statements:
            source = (after / function.path).read_bytes().splitlines()
            lines += [_describe_statement(function, statement, source) for statement in statements]
    return sorted(set(lines), key=lambda line: (line.path, line.first, line.column))


def list_kernel_lines(root: Path, paths: Iterable[str]) -> dict[tuple[str, str], list[ChangedLine]]:
    """Return all the statements of the Triton kernels in the files `paths`, by each kernel's file and name."""
    lines = {}
    for function in _parse_functions(root, (path for path in paths if path.endswith(".py"))):
        if function.is_kernel:
            source = (root / function.path).read_bytes().splitlines()
            lines[function.path, function.node.name] = [
                _describe_statement(function, statement, source) for statement in _diff_function(None, function)
            ]
    return lines


def _diff_function(old: _ParsedFunction | None, new: _ParsedFunction) -> list[ast.stmt]:
    """Return the syntax nodes of the statements in the function `new` that differ from its earlier version `old`.

    Without `old`, they all differ. A changed signature or decorator counts as a change to the first statement.
    """
    if not old or old.is_kernel != new.is_kernel:
        return list(_diff_block([], new.node.body))
    if old.normalized_syntax == new.normalized_syntax:
        return []
    statements = list(_diff_block(old.node.body, new.node.body))
    if _dump_header(old.node) != _dump_header(new.node):
        statements += _keep_effective_statements(new.node.body)[:1]
    return statements


def _parse_functions(root: Path, paths: Iterable[str]) -> list[_ParsedFunction]:
    """Parse the files `paths` under `root`, and return all their functions. A file that cannot be parsed has none."""
    functions = []
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse((root / path).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):  # whatever imports it will say so
            continue
        kernels = _find_kernels(module)
        functions += [
            _ParsedFunction(path, name, node, node in kernels) for name, node in _find_definitions(module, "")
        ]
    return functions


def _find_definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, _FunctionNode]]:
    """Yield every function below a syntax node, nested ones included, with its dotted name after `prefix`."""
    for child in ast.iter_child_nodes(node):
        name = f"{prefix}.{child.name}" if isinstance(child, _FunctionNode | ast.ClassDef) else prefix
        if isinstance(child, _FunctionNode):
            yield name, child
        yield from _find_definitions(child, name)


def _find_kernels(module: ast.Module) -> set[_FunctionNode]:
    """Return a module's Triton kernels: the functions to which it applies a `jit`, if it imports Triton at all."""
    nodes = list(ast.walk(module))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    aliases = [alias for node in imports for alias in node.names]
    imported = " ".join(ast.unparse(node) for node in imports)
    if "triton" not in imported and not any((alias.asname or alias.name) in ("tl", "gl") for alias in aliases):
        return set()
    jit_aliases = {alias.asname for alias in aliases if alias.name == "jit"}

    def is_jit(expression: ast.expr) -> bool:
        """Return whether an expression names or calls a `jit` that is not that of torch, JAX or Numba."""
        name = ast.unparse(expression).partition("(")[0]
        return name in jit_aliases or (name.endswith("jit") and not name.startswith(("torch.", "jax.", "numba.")))

    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args and is_jit(node.func)]
    passed = {ast.unparse(call.args[0]) for call in calls}
    functions = [node for node in nodes if isinstance(node, _FunctionNode)]
    return {node for node in functions if node.name in passed or any(map(is_jit, node.decorator_list))}


def _match_functions(old: list[_ParsedFunction], new: list[_ParsedFunction]) -> dict[_ParsedFunction, _ParsedFunction]:
    """Map each new function to its old version, if it has one.

    That is the function with the same file and name, or else a vanished one with the same code, or the same name.
    """
    pairs: dict[_ParsedFunction, _ParsedFunction] = {}
    for key in (
        lambda function: (function.path, function.name),
        lambda function: function.normalized_syntax,
        lambda function: function.name,
    ):
        taken = set(pairs.values())
        unpaired: dict[object, list[_ParsedFunction]] = {}
        for function in old:
            if function not in taken:
                unpaired.setdefault(key(function), []).append(function)
        for function in new:
            if function not in pairs and unpaired.get(key(function)):
                pairs[function] = unpaired[key(function)].pop(0)
    return pairs


def _apply_renames(functions: list[_ParsedFunction], renamed: Mapping[str, str]) -> None:
    """Rewrite the old code to use the new names of renamed functions, so that their callers count as unchanged."""
    if not renamed:
        return
    for function in functions:
        vars(function).pop("normalized_syntax", None)  # the cached value is about to go out of date
        for node in ast.walk(function.node):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
            elif isinstance(node, ast.Attribute):
                node.attr = renamed.get(node.attr, node.attr)


def _diff_block(old: list[ast.stmt], new: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of the block `new` that differ from the block `old`, and the neighbour of a deleted one."""
    old, new = _keep_effective_statements(old), _keep_effective_statements(new)
    matcher = difflib.SequenceMatcher(None, list(map(ast.dump, old)), list(map(ast.dump, new)), autojunk=False)
    for edit, old_start, old_stop, start, stop in matcher.get_opcodes():
        if edit == "delete":
            yield from new[start : start + 1] or new[-1:]
        elif edit != "equal":
            replaced = old[old_start:old_stop]
            for statement in new[start:stop]:
                yield from _diff_statement(statement, _pop_counterpart(statement, replaced))


def _pop_counterpart(statement: ast.stmt, candidates: list[ast.stmt]) -> ast.stmt | None:
    """Remove from the old `candidates`, and return, the one that a new statement most likely replaces.

    That is a statement with the same header, or else one of the same type.
    """
    alike = [other for other in candidates if type(other) is type(statement)]
    alike.sort(key=lambda other: _dump_header(other) != _dump_header(statement))
    if not alike:
        return None
    candidates.remove(alike[0])
    return alike[0]


def _diff_statement(statement: ast.stmt, earlier: ast.stmt | None) -> Iterator[ast.stmt]:
    """Yield a statement if its header differs from that of `earlier`, and then what differs in its nested blocks."""
    blocks = _list_nested_blocks(statement)
    old_blocks = _list_nested_blocks(earlier) if earlier else []
    has_lost_a_block = _count_effective_blocks(blocks) < _count_effective_blocks(old_blocks)
    is_changed = not earlier or _dump_header(earlier) != _dump_header(statement) or has_lost_a_block
    if is_changed and not isinstance(statement, ast.Try):
        yield statement
    for index, block in enumerate(blocks):
        old_block = old_blocks[index] if index < len(old_blocks) else []
        yield from _diff_block(old_block, block)


def _count_effective_blocks(blocks: list[list[ast.stmt]]) -> int:
    """Count the `blocks`, each a list of statements, that do more than raise, assert, declare or pass."""
    return sum(1 for block in blocks if _keep_effective_statements(block))


def _list_nested_blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Return the blocks of statements directly inside a compound statement, such as the two branches of an `if`."""
    clauses = [*getattr(statement, "handlers", []), *getattr(statement, "cases", [])]
    own = [getattr(statement, name) for name in ("body", "orelse", "finalbody") if hasattr(statement, name)]
    return own + [clause.body for clause in clauses]


def _dump_header(statement: ast.stmt) -> str:
    """Return a statement's dumped syntax without its nested blocks."""
    bare = copy.copy(statement)
    for name in _BLOCK_FIELDS:
        if hasattr(bare, name):
            setattr(bare, name, [])
    return ast.dump(bare)


def _keep_effective_statements(block: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements of `block` that do real work: all but raises, assertions, declarations and no-ops.

    Only these must be run by some test case when they change. A nested function is left out too, since it is compared
    on its own.
    """
    kept = []
    for statement in block:
        match statement:
            case ast.Raise() | ast.Assert() | ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Expr(ast.Constant()):
                pass
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(ast.Call(callee)) if ast.unparse(callee).endswith(_ASSERTIONS):
                pass
            case ast.If(body=body, orelse=orelse) if not _keep_effective_statements(
                body
            ) and not _keep_effective_statements(orelse):
                pass
            case _:
                kept.append(statement)
    return kept


def _describe_statement(function: _ParsedFunction, statement: ast.stmt, source: list[bytes]) -> ChangedLine:
    """Return the `ChangedLine` record of a statement: its file, lines and text, without any nested blocks."""
    first = statement.lineno
    text = source[first - 1]
    last = statement.end_lineno or first
    block_starts = [block[0].lineno for block in _list_nested_blocks(statement) if block]
    if block_starts:
        last = max(first, min(block_starts) - 1)
    shares_its_line = bool(text[: statement.col_offset].strip())
    column = statement.col_offset if shares_its_line else 0
    cause = Reason.KERNEL_NOT_RUN if function.is_kernel else Reason.WRAPPER_NOT_RUN
    words = text.decode(errors="replace").strip()
    if len(words) > _MAX_TEXT_LENGTH:
        words = f"{words[:_MAX_TEXT_LENGTH]} …"
    return ChangedLine(function.path, first, last, column, words, cause)
