"""Which of a project's files an import path depends on, found by reading them."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# With any of these, a module can load code that no import statement names.
_DYNAMIC = frozenset({"importlib", "pkgutil", "runpy", "__import__", "exec", "eval"})
# The names wanted from a module. None: all of it.
Wanted = frozenset[str] | None


@dataclass
class Reach:
    files: set[Path] = field(default_factory=set)
    # Top-level packages that are not under the project's import roots.
    outside: set[str] = field(default_factory=set)
    is_certain: bool = True


class Imports:
    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self._parse = functools.cache(_parse)

    def reach(self, paths: Iterable[str]) -> Reach:
        """Of import paths such as `package.module:function`."""
        reach = Reach()
        parts = (path.partition(":") for path in paths)
        pending: list[tuple[str, Wanted]] = [(module, frozenset({name.split(".")[0]})) for module, _, name in parts]
        visited = set()
        while pending:
            if (request := pending.pop()) not in visited:
                visited.add(request)
                pending += self._visit(*request, reach)
        return reach

    def _visit(self, module: str, wanted: Wanted, reach: Reach) -> Iterator[tuple[str, Wanted]]:
        stems = [root.joinpath(*module.split(".")) for root in self._roots]
        candidates = [file for stem in stems for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))]
        reach.files.update(candidates)  # deleting a module, or shadowing it, changes it too
        if parent := module.rpartition(".")[0]:
            yield parent, frozenset()
        if any(stem.is_dir() for stem in stems):
            yield from ((f"{module}.{name}", None) for name in wanted or ())
        elif not parent and not any(file.is_file() for file in candidates):
            reach.outside.add(module)
        for file in filter(Path.is_file, candidates):
            tree = self._parse(file)
            if tree is None or _is_dynamic(tree):
                reach.is_certain = False
            if tree is not None:
                is_package = file.name == "__init__.py"
                only = wanted if is_package and _only_gathers_names(tree) else None
                yield from _imported(tree, module if is_package else parent, only)


def _parse(file: Path) -> ast.Module | None:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError, RecursionError):
        return None


def _is_dynamic(tree: ast.Module) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                if name.split(".")[0] in _DYNAMIC:
                    return True
            case ast.Attribute(value=ast.Name(id="sys"), attr="path" | "modules"):
                return True
    return False


def _only_gathers_names(tree: ast.Module) -> bool:
    """An `__init__.py` of this kind ties a caller only to the modules whose names it takes."""

    def is_harmless(statement: ast.stmt) -> bool:
        match statement:
            case ast.ImportFrom() | ast.Expr(value=ast.Constant()) | ast.Assign(targets=[ast.Name(id="__all__")]):
                return True
        return False

    return all(map(is_harmless, tree.body))


def _imported(tree: ast.Module, package: str, only: Wanted) -> Iterator[tuple[str, Wanted]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if "." in alias.name:
                    yield alias.name, None
                if not alias.asname or "." not in alias.name:
                    top = alias.name.split(".")[0]
                    yield top, _attributes_used(tree, alias.asname or top)
        elif isinstance(node, ast.ImportFrom):
            anchor = package.split(".")[: len(package.split(".")) - node.level + 1] if node.level else []
            if not (module := ".".join(filter(None, [*anchor, node.module]))):
                continue
            for alias in node.names:
                if alias.name == "*":
                    yield module, None
                # `from . import module` may be there for what importing it does.
                elif only is None or (alias.asname or alias.name) in only or node.module is None:
                    yield module, frozenset({alias.name})


def _attributes_used(tree: ast.Module, name: str) -> Wanted:
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
    attributes = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.value in uses]
    return frozenset(attributes) if uses and len(attributes) == len(uses) else None
