"""Keeps the footprints of cases and test files from one gate to the next, so that they are not traced again.

The rule is coarse so that it is sound. An edit of a function's body drops the footprints that have that function, and
an edit of a data file or a pytest file drops those that use the file. Anything that may alter what importing the
project does drops them all, since one module can patch another: a file that is added or deleted, an edit outside the
bodies of functions, or an edit of a function that runs on import.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..records.adoption import Lines, is_pytest_file, is_test_helper
from ..records.requests import Reply, TraceFootprint
from ..records.tree import Footprint, Usage
from ..run.caching import digest_environment, digest_value
from ..run.edits import Outline, outline_source
from ..run.sources import file_digest
from ..run.testbed import Testbed

_FORMAT = 1
# By the path of an edited module, and then by the old first line of each unchanged definition in it: the new line.
_MovedLines = Mapping[str, Mapping[int, set[int]]]


class _UsedFile(Struct, frozen=True):
    """The state in which a file was when footprints were traced."""

    digest: str
    # Only a Python module that is no pytest file has one.
    outline: Outline | None = None


class _UntraceableFile(Struct, frozen=True):
    """A test file whose names cannot be followed. It runs after any edit, so an outdated record is safe."""

    # Of the file and of the helpers that tests share.
    digest: str
    why: str


class _StoredFootprints(Struct, frozen=True):
    """The footprints of one state of a project, by the digest of their request, with every file that they name."""

    format: int
    footprints: dict[str, Footprint]
    files: dict[str, _UsedFile]
    untraceable: dict[str, _UntraceableFile]


class FootprintCache:
    """The work tree's footprints on one testbed that are known without tracing."""

    def __init__(self, testbed: Testbed, file_digests: Mapping[str, str]) -> None:
        """`file_digests` has the digest of each of the project's files, by path, from before any was imported."""
        self._testbed = testbed
        self._file_digests = file_digests
        self._files: dict[str, _UsedFile] = {}
        self._untraceable: dict[str, _UntraceableFile] = {}

    def get(self, request: TraceFootprint) -> Reply[Footprint] | None:
        """Return the reply that a request would get, or None if it must be sent."""
        testbed, case = self._testbed, request.case
        if footprint := self._footprints.get(digest_value(request)):
            return Reply(testbed.result(case, "passed", ""), testbed.environment, footprint)
        if case.test_file and case.test_file.path in self._untraceable:
            why = self._untraceable[case.test_file.path].why
            return Reply(testbed.result(case, "skipped", why), testbed.environment)
        return None

    def add(self, traced: list[tuple[TraceFootprint, Reply[Footprint]]]) -> None:
        """Store new replies beside those that still hold. Errors are left out, since the machine may be their cause."""
        if not traced:
            return
        footprints = self._footprints
        for request, reply in traced:
            test_file = request.case.test_file
            if reply.answer and not reply.gaps and all(map(self._describe_file, _list_files(reply.answer))):
                footprints[digest_value(request)] = reply.answer
            elif test_file and reply.result.verdict == "skipped" and test_file.path in self._file_digests:
                digest = self._digest_with_helpers(test_file.path)
                self._untraceable[test_file.path] = _UntraceableFile(digest, reply.result.message)
        self._testbed.cache.write(self._name, _StoredFootprints(_FORMAT, footprints, self._files, self._untraceable))

    @cached_property
    def _name(self) -> str:
        """The name of the record, which covers all that a footprint depends on besides the contents of files."""
        testbed = self._testbed
        surroundings = (digest_environment(testbed), testbed.environment.hardware, testbed.pool.targets)
        return f"footprints-{digest_value([surroundings, sorted(self._file_digests)])}"

    @cached_property
    def _footprints(self) -> dict[str, Footprint]:
        """The stored footprints that hold for the work tree, by the digest of their request."""
        for stored in self._testbed.cache.read_copies(self._name, _StoredFootprints, _FORMAT):
            for path, untraceable in stored.untraceable.items():
                if untraceable.digest == self._digest_with_helpers(path):
                    self._untraceable[path] = untraceable
            if footprints := dict(self._carry_over(stored)):
                return footprints
        return {}

    def _digest_with_helpers(self, test_file: str) -> str:
        """Return a digest of a test file and of all test code that is not itself a file of tests."""
        return digest_value([self._file_digests.get(test_file), self._helper_digests])

    @cached_property
    def _helper_digests(self) -> list[str]:
        """The digests of the conftests and other helpers of the project's tests."""
        return [self._file_digests[path] for path in sorted(filter(is_test_helper, self._file_digests))]

    def _carry_over(self, stored: _StoredFootprints) -> Iterator[tuple[str, Footprint]]:
        """Yield each stored footprint that no later edit concerns, by key, with the line numbers of the work tree."""
        edited = {path for path, used in stored.files.items() if used.digest != self._file_digests.get(path)}
        self._files.update({path: used for path, used in stored.files.items() if path not in edited})
        moved: dict[str, dict[int, set[int]]] = {}
        for path in edited:
            before, after = stored.files[path].outline, self._describe_file(path)
            if before:
                if not after or not after.outline or after.outline.module.digest != before.module.digest:
                    return
                moved[path] = before.follow_definitions(after.outline)

        usages = [usage for footprint in stored.footprints.values() for usage in astuple(footprint)]
        if any(_has_edited_function(usage.on_import, moved) for usage in usages):
            return
        for key, footprint in stored.footprints.items():
            if not any(_is_outdated(usage, edited, moved) for usage in astuple(footprint)):
                yield key, Footprint(*(_renumber(usage, edited, moved) for usage in astuple(footprint)))

    def _describe_file(self, path: str) -> _UsedFile | None:
        """Return a file's state, or None if it is not one of the project's or was edited after the run began."""
        if path not in self._files:
            file = self._testbed.project.root / path
            outline = None
            if path.endswith(".py") and not is_pytest_file(path) and file.is_file():
                outline = outline_source(file.read_bytes())
            if file_digest(file) != self._file_digests.get(path):
                return None
            self._files[path] = _UsedFile(self._file_digests[path], outline)
        return self._files[path]


def _list_files(footprint: Footprint) -> set[str]:
    """Return the path of every file that a footprint names, except bytecode, which follows from its source."""
    paths: set[str] = set()
    for usage in astuple(footprint):
        paths.update(usage.imported.values(), usage.functions, usage.on_import, usage.read, usage.binaries)
    return {path for path in paths if "__pycache__" not in path}


def _is_outdated(usage: Usage, edited: set[str], moved: _MovedLines) -> bool:
    """Return whether some code may use other things now, given the files that were `edited` since it was traced."""
    if not edited.isdisjoint(usage.read | usage.binaries):
        return True
    without_outline = edited - moved.keys()
    if not without_outline.isdisjoint({*usage.imported.values(), *usage.functions}):
        return True
    return _has_edited_function(usage.functions, moved)


def _has_edited_function(functions: Lines, moved: _MovedLines) -> bool:
    """Return whether any of some functions, given by their old first lines, has been edited."""
    return any(not functions[path] <= moved[path].keys() for path in functions.keys() & moved.keys())


def _renumber(usage: Usage, edited: set[str], moved: _MovedLines) -> Usage:
    """Return a usage that still holds, with each function at the line where it now begins."""

    def follow(functions: Lines) -> Lines:
        """Return the new first lines of some functions."""
        followed = {}
        for path, lines in functions.items():
            if path in moved:
                followed[path] = {new for line in lines for new in moved[path][line]}
            elif path not in edited:  # else it is a pytest file that only shared the traced code's process
                followed[path] = lines
        return followed

    return replace(usage, functions=follow(usage.functions), on_import=follow(usage.on_import))
