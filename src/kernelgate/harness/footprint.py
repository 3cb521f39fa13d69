"""Finds what a case uses of its project: the functions that ran, those that they refer to, and the files behind them.

Running alone would miss the helpers of a compiled Triton kernel, the branches that only some checks take, and whatever
a cache answered. References alone would miss registries and custom operators.
"""

import ast
import functools
import inspect
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from ..records.adoption import is_test_code
from ..records.tree import Usage
from .importing import Importer
from .references import ReferenceCollector
from .sides import file_of, is_compiled
from .torch_internals import OPS_MODULE_NAME
from .tracing import recording_called_code

# Code of these names may start on a function's line and run without it, as a part of its decorators or signature.
_NOT_FUNCTIONS = ("<module>", "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "__annotate__", "<generic param")
_DYNAMIC_IMPORT = re.compile(rb"\b(import_module|__import__|sys\.modules|resolve_name|pkgutil)\b")
# These open source files for Python's own purposes, whoever called them.
_SOURCE_READERS = ("importlib", "_frozen_importlib_external", "warnings", "traceback")


class FootprintTracer:
    """Records which of the project's functions run, and which files are opened, and sums that up as a `Usage`.

    A process has one. What happens only once there, such as an import, is counted for every later case too.
    """

    def __init__(self, importer: Importer) -> None:
        self.importer = importer
        self._project_paths: dict[str, str | None] = {}
        self._ran_on_import: set[CodeType] = set()
        self._opened: set[str] = set()
        # The source files that the project's own code opened, and not Python or Triton in order to compile them.
        self._opened_by_project: set[str] = set()
        self._subprocess_arguments: set[str] = set()
        self._loaded_libraries: set[str] = set()
        self._is_recording = False

    def install_audit_hook(self) -> None:
        """Let this tracer see the files, subprocesses and libraries that are opened. The hook cannot be removed."""
        sys.addaudithook(self._on_audit_event)

    @contextmanager
    def recording(self, ran: set[CodeType] | None = None) -> Iterator[None]:
        """Add to the set `ran` the code object of each of the project's functions that runs inside the block.

        Without `ran`, they go to the tracer's own set of code that ran on import. Opened files are recorded too.
        """
        destination = self._ran_on_import if ran is None else ran
        called: list[CodeType] = []
        self._is_recording = True
        try:
            with recording_called_code(called):
                yield
        finally:
            self._is_recording = False
            destination.update(code for code in called if self._project_path(code.co_filename))

    def summarize_usage(self, import_paths: Iterable[str], roots: Iterable[object], ran: set[CodeType]) -> Usage:
        """Return the functions, modules, files and packages that some callables depend on.

        That tells which edits can affect them. `import_paths` names the callables, as `module:name`, and `ran` holds
        the code objects that ran when they were called. Functions that did not run count too, if that code or one of
        the objects in `roots` refers to them.
        """
        references = self._new_collector()
        references.collect_from([*roots, *_functions_from_code(ran)])
        codes = ran | references.codes
        module_files = {name: file for name, module in list(sys.modules.items()) if (file := file_of(module))}
        modules = self._find_used_modules(import_paths, codes, module_files)
        imported = {name: path for name in modules if (path := self._project_path(module_files[name]))}
        self._add_unrecorded_imports(imported)

        opened = (self._opened | references.unimportable_files) - set(module_files.values())
        passed_to_subprocess = self._existing_project_paths(self._subprocess_arguments)
        extensions = {module_files[name] for name in modules if self._may_be_own_extension(name, module_files[name])}
        library_modules = [name for name, path in imported.items() if not is_test_code(path)]
        packages = _top_level_names(modules | references.lazy_imports)
        return Usage(
            functions=self._first_lines_by_path(codes),
            on_import=self._first_lines_by_path(self._ran_on_import),
            imported=imported,
            imports_by_name=any(_has_dynamic_import(module_files[name]) for name in imported),
            may_load_any_module=references.may_load_any_module,
            mutated={imported[name] for name in library_modules if self.importer.is_mutated(name)},
            packages=packages - _top_level_names(imported) - sys.stdlib_module_names,
            read=self._existing_project_paths(opened | self._opened_by_project) | passed_to_subprocess,
            starts_a_script=any(path.endswith((".py", ".sh")) for path in passed_to_subprocess),
            binaries={self._binary_path(file) for file in self._loaded_libraries | extensions},
        )

    def _find_used_modules(
        self, import_paths: Iterable[str], codes: set[CodeType], module_files: dict[str, str]
    ) -> set[str]:
        """Return the names of the modules that some code depends on, including all that those modules import.

        The search starts at the modules that `import_paths` name and those that define the code objects `codes`.
        `module_files` maps the name of each loaded module to its file.
        """
        code_files = {code.co_filename for code in codes}
        named = [path.partition(":")[0] for path in import_paths]
        defining = [name for name, file in module_files.items() if file in code_files]
        return self.importer.transitive_imports([*named, *defining]) & module_files.keys()

    def _project_path(self, file: str) -> str | None:
        """Return a file's path from the project's root, or None if it is not the project's. Answers are cached."""
        if file not in self._project_paths:
            self._project_paths[file] = self.importer.side.path_of(file) if os.path.isabs(file) else None
        return self._project_paths[file]

    def _existing_project_paths(self, files: Iterable[str]) -> set[str]:
        """Return the paths from the project's root of those files that exist and are the project's."""
        return {path for file in files if os.path.isfile(file) and (path := self._project_path(file))}

    def _new_collector(self) -> ReferenceCollector:
        """Return a new ReferenceCollector, which finds the project's functions that given objects refer to.

        If it imports a module during its search, this tracer records the code that the import runs.
        """
        return ReferenceCollector(self.importer, self._project_path, self.recording)

    def _add_unrecorded_imports(self, modules: Iterable[str]) -> None:
        """Estimate which functions ran on the import of each named module, if this tracer did not see that import.

        Every function that such a module's top-level code refers to is recorded as having run on import. The tracer
        misses an import that happens during a call, or before tracing began.
        """
        recorded = {code.co_filename for code in self._ran_on_import if code.co_name == "<module>"}
        for module in [sys.modules[name] for name in modules]:
            file = str(file_of(module))
            if file.endswith(".py") and file not in recorded:
                references = self._new_collector()
                references.collect_from(references.look_up_names(_names_outside_functions(file), vars(module)))
                self._ran_on_import |= references.codes

    def _may_be_own_extension(self, module: str, file: str) -> bool:
        """Return whether a module may be the project's compiled extension, which can lie outside its package."""
        is_top_level = "." not in module and module not in sys.stdlib_module_names
        return is_compiled(file) and (is_top_level or self.importer.is_own(module, file))

    def _binary_path(self, file: str) -> str:
        """Return a compiled library's path from the project's root, or its absolute path if it lies elsewhere."""
        path, real = self._project_path(file), os.path.realpath(file)
        if path and os.path.realpath(self.importer.side.root / path) == real:
            return path
        return real

    def _first_lines_by_path(self, codes: Iterable[CodeType]) -> dict[str, set[int]]:
        """Return the first line of each of the project's functions among `codes`, by the path of its file."""
        lines = defaultdict(set)
        for code in codes:
            if not code.co_name.startswith(_NOT_FUNCTIONS) and (path := self._project_path(code.co_filename)):
                lines[path].add(code.co_firstlineno)
        return dict(lines)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """While recording, note each file that is read, passed to a subprocess or loaded with ctypes."""
        if not self._is_recording:
            return
        if event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY:  # what is only written is no input
            files = _absolute_paths(arguments[:1])
            self._opened.update(files)
            if any(file.endswith(".py") for file in files) and self._is_event_from_project():
                self._opened_by_project.update(files)
        elif event == "subprocess.Popen" and isinstance(arguments[1], list | tuple):
            # A shell's command line is one argument.
            words = [word for argument in arguments[1] for word in str(argument).split()]
            self._subprocess_arguments.update(_absolute_paths([*arguments[1], *words]))
        elif event == "ctypes.dlopen" and self._is_event_from_project():
            self._loaded_libraries.update(filter(os.path.isfile, _absolute_paths(arguments[:1])))

    def _is_event_from_project(self) -> bool:
        """Return whether the project's code caused the audit event, also via the standard library or `torch.ops`."""
        frame: FrameType | None = sys._getframe(2)  # the one below the audit hook
        while frame:
            module = frame.f_globals.get("__name__", "")
            package = module.partition(".")[0]
            if package in _SOURCE_READERS:
                return False
            if package not in sys.stdlib_module_names and module != OPS_MODULE_NAME:
                return self.importer.is_own(module)
            frame = frame.f_back
        return False


def _functions_from_code(codes: set[CodeType]) -> list[FunctionType]:
    """Return a function object for each of these code objects, so that the global names it uses can be looked up.

    Each gets its module's globals. Class bodies are left out: one runs when its module is imported, which does not show
    that its methods are used.
    """
    namespaces = {file_of(module): vars(module) for module in list(sys.modules.values()) if file_of(module)}
    functions = []
    for code in codes:
        if code.co_filename in namespaces and code.co_flags & inspect.CO_NEWLOCALS:
            empty_closure = tuple(CellType() for _ in code.co_freevars)
            functions.append(FunctionType(code, namespaces[code.co_filename], closure=empty_closure))
    return functions


@functools.cache
def _has_dynamic_import(file: str) -> bool:
    """Return whether a source file mentions a way to import a module by a computed name."""
    return file.endswith(".py") and bool(_DYNAMIC_IMPORT.search(Path(file).read_bytes()))


@functools.cache
def _names_outside_functions(file: str) -> set[str]:
    """Return the names and attributes that a source file uses outside function bodies, and so looks up on import."""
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


def _top_level_names(modules: Iterable[str]) -> set[str]:
    """Return the top-level package of each module name, such as `torch` for `torch.nn`."""
    return {module.partition(".")[0] for module in modules}


def _absolute_paths(values: Iterable[object]) -> list[str]:
    """Return as an absolute path each value that is a string, bytes or a path."""
    return [os.path.abspath(os.fsdecode(value)) for value in values if isinstance(value, str | bytes | os.PathLike)]
