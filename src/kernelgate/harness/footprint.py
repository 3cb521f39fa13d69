"""Finds what a case uses of its project: the functions that ran, those that they refer to, and the files behind them.

Running alone would miss the helpers of a compiled Triton kernel, the branches that only some checks take, and whatever
a cache answered. References alone would miss registries and custom operators.
"""

import ast
import cProfile
import functools
import inspect
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from ..records.adoption import is_test_code
from ..records.tree import Usage
from .importing import Importer
from .references import References
from .sides import file_of, is_compiled

# Code of these names may start on a function's line and run without it, as a part of its decorators or signature.
_NOT_FUNCTIONS = ("<module>", "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "__annotate__", "<generic param")
_IMPORTS_BY_NAME = re.compile(rb"\b(import_module|__import__|sys\.modules|resolve_name|pkgutil)\b")


class Tracer:
    """One for a process. What happens only once there, such as an import, is counted for every later case too."""

    def __init__(self, importer: Importer) -> None:
        self.importer = importer
        self._paths: dict[str, str | None] = {}
        self._on_import: set[CodeType] = set()
        self._opened: set[str] = set()
        # Those that the project's own code opened, and not Python or Triton in order to compile them.
        self._opened_by_project: set[str] = set()
        self._named_to_a_process: set[str] = set()
        self._libraries: set[str] = set()
        self._is_listening = False
        sys.addaudithook(self._audit)

    @contextmanager
    def recording(self, ran: set[CodeType] | None = None) -> Iterator[None]:
        """Add the project's code that runs inside to `ran`, or without it, to the code that runs on import."""
        profile = cProfile.Profile(subcalls=False, builtins=False)
        self._is_listening = True
        in_threads: set[CodeType] = set()
        threading.setprofile(lambda frame, *_: in_threads.add(frame.f_code))
        profile.enable()
        try:
            yield
        finally:
            profile.disable()
            threading.setprofile(None)
            self._is_listening = False
            codes = [*in_threads, *(entry.code for entry in profile.getstats() if isinstance(entry.code, CodeType))]
            (self._on_import if ran is None else ran).update(code for code in codes if self.path_of(code.co_filename))

    def usage(self, paths: Iterable[str], roots: Iterable[object], ran: set[CodeType]) -> Usage:
        """Sum up what the callables at these import paths use, given the code that ran on their behalf."""
        references = self._references()
        references.follow([*roots, *self._functions_of(ran)])
        codes = ran | references.codes
        files = {code.co_filename for code in codes}
        loaded = {name: file for name, module in list(sys.modules.items()) if (file := file_of(module))}
        used = [name for name, file in loaded.items() if file in files]
        modules = self.importer.closure([*(path.partition(":")[0] for path in paths), *used]) & loaded.keys()
        imported = {name: path for name in modules if (path := self.path_of(loaded[name]))}
        self._note_unrecorded_imports(imported)
        opened = (self._opened | references.unloadable) - set(loaded.values()) | self._opened_by_project
        arguments = self._paths_of(self._named_to_a_process)
        libraries = self._libraries | {loaded[name] for name in modules if self._may_be_built_here(name, loaded[name])}
        library_code = [name for name, path in imported.items() if not is_test_code(path)]
        return Usage(
            functions=self._by_file(codes),
            on_import=self._by_file(self._on_import),
            imported=imported,
            imports_by_name=any(_imports_by_name(loaded[name]) for name in imported),
            mutated={imported[name] for name in library_code if self.importer.is_mutated(name)},
            packages=_top_levels(modules | references.lazy_imports) - _top_levels(imported) - sys.stdlib_module_names,
            read=self._paths_of(opened) | arguments,
            starts_a_script=any(path.endswith((".py", ".sh")) for path in arguments),
            binaries={self._binary_path(file) for file in libraries},
        )

    def path_of(self, file: str) -> str | None:
        if file not in self._paths:
            self._paths[file] = self.importer.side.path_of(file) if os.path.isabs(file) else None
        return self._paths[file]

    def _paths_of(self, files: Iterable[str]) -> set[str]:
        return {path for file in files if os.path.isfile(file) and (path := self.path_of(file))}

    def _references(self) -> References:
        return References(self.importer, self.path_of, self.recording)

    def _note_unrecorded_imports(self, modules: Iterable[str]) -> None:
        """Take a module that was imported during a call, or before tracing began, to have run all that it names."""
        recorded = {code.co_filename for code in self._on_import if code.co_name == "<module>"}
        for module in [sys.modules[name] for name in modules]:
            file = str(file_of(module))
            if file.endswith(".py") and file not in recorded:
                references = self._references()
                references.follow(references.named(_names_outside_functions(file), vars(module)))
                self._on_import |= references.codes

    def _may_be_built_here(self, module: str, file: str) -> bool:
        """Whether a module may be the project's extension, which can be installed beside its package."""
        is_top_level = "." not in module and module not in sys.stdlib_module_names
        return is_compiled(file) and (is_top_level or self.importer.is_own(module, file))

    def _binary_path(self, file: str) -> str:
        path, real = self.path_of(file), os.path.realpath(file)
        return path if path and os.path.realpath(self.importer.side.root / path) == real else real

    def _by_file(self, codes: Iterable[CodeType]) -> dict[str, set[int]]:
        lines = defaultdict(set)
        for code in codes:
            if not code.co_name.startswith(_NOT_FUNCTIONS) and (path := self.path_of(code.co_filename)):
                lines[path].add(code.co_firstlineno)
        return dict(lines)

    def _functions_of(self, codes: set[CodeType]) -> list[FunctionType]:
        """Give each function's code its module's globals, in which its names can be looked up.

        A class's body runs when its module is imported, which says nothing of whether its methods are used.
        """
        namespaces = {file_of(module): vars(module) for module in list(sys.modules.values()) if file_of(module)}
        return [
            FunctionType(code, namespaces[code.co_filename], closure=tuple(CellType() for _ in code.co_freevars))
            for code in codes
            if code.co_filename in namespaces and code.co_flags & inspect.CO_NEWLOCALS
        ]

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_listening:
            return
        if event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY:  # what is only written is no input
            files = _as_files(arguments[:1])
            self._opened.update(files)
            if any(file.endswith(".py") for file in files) and self._is_called_by_the_project():
                self._opened_by_project.update(files)
        elif event == "subprocess.Popen" and isinstance(arguments[1], list | tuple):
            # A shell's command line is one argument.
            words = [word for argument in arguments[1] for word in str(argument).split()]
            self._named_to_a_process.update(_as_files([*arguments[1], *words]))
        elif event == "ctypes.dlopen" and self._is_called_by_the_project():
            self._libraries.update(filter(os.path.isfile, _as_files(arguments[:1])))

    def _is_called_by_the_project(self) -> bool:
        """Whether the project's code caused an audit event: itself, or through the standard library or `torch.ops`."""
        frame: FrameType | None = sys._getframe(2)
        while frame:
            module = frame.f_globals.get("__name__", "")
            package = module.partition(".")[0]
            if package in ("importlib", "_frozen_importlib_external", "warnings", "traceback"):
                return False
            if package not in sys.stdlib_module_names and module != "torch._ops":
                return self.importer.is_own(module)
            frame = frame.f_back
        return False


@functools.cache
def _imports_by_name(file: str) -> bool:
    return file.endswith(".py") and bool(_IMPORTS_BY_NAME.search(Path(file).read_bytes()))


@functools.cache
def _names_outside_functions(file: str) -> set[str]:
    """Give the names that importing a file looks up."""
    names = set()
    pending: list[ast.AST] = [ast.parse(Path(file).read_bytes())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = []
        elif isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        pending += ast.iter_child_nodes(node)
    return names


def _top_levels(modules: Iterable[str]) -> set[str]:
    return {module.partition(".")[0] for module in modules}


def _as_files(values: Iterable[object]) -> list[str]:
    return [os.path.abspath(os.fsdecode(value)) for value in values if isinstance(value, str | bytes | os.PathLike)]
