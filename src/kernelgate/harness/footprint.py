"""Finds what a case uses of its project: the functions that ran, those that they refer to, and the files behind them.

Running alone would miss the helpers of a compiled Triton kernel, the branches that only some checks take, and whatever
a cache answered. References alone would miss registries and custom operators.
"""

import cProfile
import dis
import gc
import importlib.util
import inspect
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ..records.tree import Usage
from .importing import Importer
from .sides import file_of, is_compiled

# The last two are Python's own code for a signature. It starts on the function's line, and runs without the function.
_NOT_FUNCTIONS = ("<module>", "__annotate__", "<generic parameters")


class Tracer:
    """One for a process. What happens only once there, such as an import, is counted for every later case too."""

    def __init__(self, importer: Importer) -> None:
        self.importer = importer
        self._paths: dict[str, str | None] = {}
        self._on_import: set[CodeType] = set()
        self._opened: set[str] = set()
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

    def usage(self, paths: Iterable[str], roots: Iterable[object], ran: set[CodeType], is_whole: bool) -> Usage:
        """Sum up the callables at these import paths. `is_whole` says that their call ran to its end."""
        references = _References(self, follows_containers=not is_whole)
        references.follow([*roots, *self._functions_of(ran)])
        if ran:  # a function that did not run, as one behind a cache, may take any entry of a registry
            unseen = _References(self, follows_containers=True)
            unseen.follow([*self._functions_of(references.codes - ran)])
            references.codes |= unseen.codes
        codes = ran | references.codes
        entries = [path.split(":") for path in paths]
        files = {code.co_filename for code in codes}
        loaded = {name: file for name, module in list(sys.modules.items()) if (file := file_of(module))}
        used = [name for name, file in loaded.items() if file in files]
        modules = self.importer.closure([*(module for module, _ in entries), *used]) & loaded.keys()
        imported = {name: path for name in modules if (path := self.path_of(loaded[name]))}
        opened = (self._opened | references.unloadable) - set(loaded.values())
        libraries = self._libraries | {loaded[name] for name in modules if self._may_be_built_here(name, loaded[name])}
        return Usage(
            functions=self._by_file(codes),
            ran=self._by_file(ran),
            on_import=self._by_file(self._on_import),
            entries={(imported[module], name.partition(".")[0]) for module, name in entries if module in imported},
            imported=imported,
            read={path for file in opened if os.path.isfile(file) and (path := self.path_of(file))},
            binaries={self._binary_path(file) for file in libraries},
        )

    def path_of(self, file: str) -> str | None:
        if file not in self._paths:
            self._paths[file] = self.importer.side.path_of(file) if os.path.isabs(file) else None
        return self._paths[file]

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
        if event == "open":
            self._opened.update(_as_files(arguments[:1]))
        elif event == "subprocess.Popen" and isinstance(arguments[1], list | tuple):
            self._opened.update(_as_files(arguments[1]))
        elif event == "ctypes.dlopen":
            self._libraries.update(filter(self._is_loaded_for_the_project, _as_files(arguments[:1])))

    def _is_loaded_for_the_project(self, file: str) -> bool:
        """Whether the project's code asked for a library, itself or through `torch.ops.load_library`."""
        frame: Any = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") in ("ctypes", "torch._ops", __name__):
            frame = frame.f_back
        return os.path.isfile(file) and bool(frame) and self.importer.is_own(frame.f_globals.get("__name__", ""))


class _References:
    """Walks from callables to all the project's functions that they name, wrap or hold."""

    def __init__(self, tracer: Tracer, follows_containers: bool) -> None:
        self._tracer, self._follows_containers = tracer, follows_containers
        self.codes: set[CodeType] = set()
        # The files of modules that a function imports, and that cannot be imported here.
        self.unloadable: set[str] = set()

    def follow(self, pending: list[object]) -> None:
        visited: dict[int, object] = {}
        while pending:
            if id(value := pending.pop()) not in visited:
                visited[id(value)] = value
                pending += self._behind(value)

    def _behind(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is FunctionType:
            held = [it for cell in value.__closure__ or () for it in gc.get_referents(cell)]
            held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
            return held + (self._named_by(value) if self._tracer.path_of(value.__code__.co_filename) else [])
        if issubclass(kind, type):
            return [*value.__bases__, *vars(value).values()] if self._is_own(value) else []
        if issubclass(kind, dict | list | tuple):
            return gc.get_referents(value) if self._follows_containers else []
        if kind is ModuleType or not (callable(value) or self._is_own(kind) or _is_wrapper(kind)):
            return []
        # A wrapper or an instance: its class and its attributes.
        parts = gc.get_referents(value)
        return [kind, *parts, *(item for part in parts if type(part) is dict for item in part.values())]

    def _is_own(self, kind: type) -> bool:
        return self._tracer.importer.is_own(str(vars(kind).get("__module__")))

    def _named_by(self, function: FunctionType) -> list[object]:
        codes = list(_with_inner(function.__code__))
        self.codes.update(codes)
        names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
        imported = [module for code in codes for module in self._imported_by(code, function.__globals__)]
        spaces, found = [function.__globals__, *map(vars, imported)], []
        for space in spaces:  # it grows: a module or a registry that is named is searched for the same names
            found += (values := [space[name] for name in names if name in space])
            inner = [vars(it) for it in values if type(it) is ModuleType and self._tracer.importer.is_own(it.__name__)]
            inner += [it for it in values if issubclass(type(it), dict)]
            spaces += [each for each in inner if not any(each is known for known in spaces)]
        return found

    def _imported_by(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            try:
                name = resolve_name("." * level.argval + step.argval, namespace.get("__package__"))
                top = importlib.util.find_spec(name.partition(".")[0])
                if top and self._tracer.importer.is_own(top.name, top.origin):
                    with self._tracer.recording():
                        __import__(name, fromlist=wanted.argval or ())
                    yield from (sys.modules[name], sys.modules[top.name])
            except Exception as error:  # it may need a device that is not here
                self.unloadable.update(_files_passed_by(error))


def _is_wrapper(kind: type) -> bool:
    """Whether a type holds a function without being callable, as Triton's kernels, which are subscripted, do."""
    return kind in (classmethod, property) or (hasattr(kind, "__getitem__") and hasattr(kind, "run"))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _files_passed_by(error: BaseException) -> Iterator[str]:
    if isinstance(error, SyntaxError) and error.filename:
        yield error.filename
    yield from (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))


def _as_files(values: Iterable[object]) -> list[str]:
    return [os.path.abspath(os.fsdecode(each)) for each in values if isinstance(each, str | bytes | os.PathLike)]
