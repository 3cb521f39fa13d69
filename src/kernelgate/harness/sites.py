"""Reads a source file for its coverage sites, and for the constants that its functions use and test for.

A coverage site is something that a call can reach: a line, one side of a branch, a loop's second turn or a false mask.
"""

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

# The position of the mask among the arguments of each of Triton's memory operations.
_MASK_POSITIONS = {
    "load": 1,
    "store": 2,
    **{f"atomic_{name}": 2 for name in ("add", "max", "min", "and", "or", "xor", "xchg")},
}


@dataclass(frozen=True)
class ParsedSource:
    """A Python file's lines and syntax tree."""

    lines: list[str]
    module: ast.Module
    # Nested ones too, each after the function that holds it.
    functions: list[FunctionNode]
    # The innermost statement on each line.
    statements: dict[int, ast.stmt]

    def function_at(self, line: int) -> FunctionNode | None:
        """Return the innermost function that contains a line, or None."""
        for function in reversed(self.functions):
            if line in line_range(function):
                return function
        return None


@functools.cache
def parse_source(file: str) -> ParsedSource:
    """Read and parse a Python file, once for each process."""
    lines = linecache.getlines(file)
    module = ast.parse("".join(lines))
    nodes = [node for node in ast.walk(module) if isinstance(node, ast.stmt)]  # the outer ones come first
    statements = {line: node for node in nodes for line in line_range(node)}
    return ParsedSource(lines, module, [node for node in nodes if isinstance(node, FunctionNode)], statements)


def find_definition(code: CodeType) -> FunctionNode | None:
    """Return the syntax tree of the `def` that some code was compiled from, or None, as for a lambda."""
    for function in parse_source(code.co_filename).functions:
        if (function.name, first_line_number(function)) == (code.co_name, code.co_firstlineno):
            return function
    return None


def first_line_number(function: FunctionNode) -> int:
    """Return the line on which a function begins for Python: that of its first decorator, or else of its `def`."""
    return min(part.lineno for part in (function, *function.decorator_list))


def line_range(statement: ast.stmt) -> range:
    """Return the numbers of all the lines that a statement spans."""
    return range(statement.lineno, (statement.end_lineno or 0) + 1)


def is_kernel(function: FunctionNode) -> bool:
    """Return whether a function has a decorator whose name ends in `jit`, as a Triton function does."""
    return any(ast.unparse(decorator).partition("(")[0].endswith("jit") for decorator in function.decorator_list)


def find_sites(function: FunctionNode) -> Iterator[tuple[int, str]]:
    """Yield a line number and a kind for each thing in a function's syntax tree that coverage can count as reached.

    The kinds are "line" for a statement, "true" and "false" for the sides of an `if`, and "second turn" for a loop's
    second iteration. A Triton kernel also has "where true", "where false" and "mask false".
    """
    has_lanes = is_kernel(function)
    for statement in _walk_executable_statements(function.body):
        kinds = ["line", *_branch_site_kinds(statement)]
        if has_lanes:
            kinds += _lane_site_kinds(statement)
        for kind in kinds:
            yield statement.lineno, kind


def find_mask(call: ast.Call) -> ast.expr | None:
    """Return the mask argument of a Triton load, store or atomic operation. None if it has none, or a constant one."""
    position = _MASK_POSITIONS.get(getattr(call.func, "attr", ""))
    if position is None or not call.args or isinstance(call.args[0], ast.List):  # a descriptor takes a list of offsets
        return None
    by_keyword = [keyword.value for keyword in call.keywords if keyword.arg == "mask"]
    masks = by_keyword or call.args[position:]
    if not masks or isinstance(masks[0], ast.Constant):
        return None
    return masks[0]


def find_names(function: FunctionNode) -> set[str]:
    """Return the names of all the variables and attributes that a function mentions."""
    return set(_list_identifiers(function))


def find_integers(function: FunctionNode, source: ParsedSource) -> set[int]:
    """Return the integer literals in a function, and in the module's constants that the function names."""
    names = find_names(function)
    roots: list[ast.AST] = [function]
    for statement in source.module.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in names:
            roots.append(statement)
    nodes = (node for root in roots for node in ast.walk(root))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is int}


def find_compared_constants(function: FunctionNode) -> Iterator[tuple[str, int | float | str]]:
    """Yield a (name, constant) pair for each string or number that a function's syntax tree compares something with.

    The name is the comparison's first variable or attribute in lower case, so `N > 64` gives ("n", 64).
    """
    for comparison in ast.walk(function):
        if not isinstance(comparison, ast.Compare):
            continue
        names = _list_identifiers(comparison)
        if not names:
            continue
        for node in ast.walk(comparison):
            value = node.value if isinstance(node, ast.Constant) else None
            if isinstance(value, str) or (isinstance(value, int | float) and fits_int32(value)):
                yield names[0].lower(), value


def find_lookup_keys(function: FunctionNode, source: ParsedSource) -> Iterator[tuple[str, int | str]]:
    """Yield a (name, key) pair for each constant key of a dict in which a function looks a variable up.

    The dict is written in place or as a constant of the module, so `{"relu": f}[mode]` gives ("mode", "relu").
    """
    constants = {
        ast.unparse(statement.targets[0]): statement.value
        for statement in source.module.body
        if isinstance(statement, ast.Assign)
    }
    for lookup in ast.walk(function):
        if not isinstance(lookup, ast.Subscript) or not isinstance(lookup.slice, ast.Name):
            continue
        table = constants.get(ast.unparse(lookup.value), lookup.value)
        if not isinstance(table, ast.Dict):
            continue
        for key in table.keys:
            value = key.value if isinstance(key, ast.Constant) else None
            if isinstance(value, str) or (isinstance(value, int) and fits_int32(value)):
                yield lookup.slice.id.lower(), value


def fits_int32(number: float) -> bool:
    """Return whether a number's magnitude is below 2**31."""
    return abs(number) < 2**31


def _list_identifiers(root: ast.AST) -> list[str]:
    """Return the names of the variables and attributes in a syntax tree, the outermost first."""
    identifiers = []
    for node in ast.walk(root):
        if isinstance(node, ast.Name):
            identifiers.append(node.id)
        elif isinstance(node, ast.Attribute):
            identifiers.append(node.attr)
    return identifiers


def _branch_site_kinds(statement: ast.stmt) -> list[str]:
    """Return the outcomes of a statement that branch coverage counts: "true" and "false" for an `if`.

    A loop gives "second turn", which stands for its second iteration. Any other statement gives none, nor does one
    whose body is on the same line.
    """
    if not isinstance(statement, ast.If | ast.For | ast.While):
        return []
    if statement.body[0].lineno <= statement.lineno:  # tracing lines cannot show a body on the statement's own line
        return []
    return ["true", "false"] if isinstance(statement, ast.If) else ["second turn"]


def _lane_site_kinds(statement: ast.stmt) -> list[str]:
    """Return the per-element outcomes that coverage counts for a statement of a Triton kernel.

    Each `where` call gives "where true" and "where false". Each masked load, store or atomic gives "mask false".
    """
    kinds = []
    expressions = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]
    for expression in expressions:
        for node in ast.walk(expression):
            if not isinstance(node, ast.Call):
                continue
            if getattr(node.func, "attr", None) == "where":
                kinds += ["where true", "where false"]
            elif find_mask(node):
                kinds.append("mask false")
    return kinds


def _walk_executable_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements in a body that execute, nested ones too, but not those inside an inner function or class."""
    for statement in body:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not is_docstring and not isinstance(statement, ast.Global | ast.Nonlocal | ast.Try):
            yield statement
        if not isinstance(statement, FunctionNode | ast.ClassDef):
            children = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.stmt)]
            yield from _walk_executable_statements(children)
