"""Caches the calls that a test file or a script made, for as long as everything that it used stays the same."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from ...manifest.test_files import SETTINGS_FILES
from ...records.adoption import Rehearsal, SeenCall, UsedCode, is_test_code
from ...records.case import TestFile
from ...run import edits
from ...run.caching import digest_environment, digest_value
from ...run.sources import file_digest
from ...run.testbed import Testbed

_FORMAT = 1
# What makes calls: a test file with its entry in the manifest, or a script's command line.
Origin = TestFile | str


class _UsedFile(msgspec.Struct, frozen=True):
    """A file on which some calls depend."""

    digest: str
    # The indices, among the file's functions, of those that ran. With None, the whole file counts.
    functions: list[int] | None = None


class CachedCalls(msgspec.Struct):
    """The calls of one test file or script, with all that they depend on."""

    format: int
    calls: list[SeenCall]
    # A digest of all that the calls may depend on outside the project's code.
    environment_digest: str
    used: dict[str, _UsedFile]
    # By `SeenCall.key`.
    rehearsals: dict[str, Rehearsal] = {}


class CallCache:
    """Reads and writes `CachedCalls`, for one testbed."""

    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._root = testbed.project.root
        self._file_digests: dict[tuple[str, tuple[int, ...] | None], str] = {}

    def load(self, origin: Origin) -> CachedCalls | None:
        """Return the stored calls of a test file or a script, or None if there are none.

        They are out of date only if both this machine's copy and the store's are.
        """
        outdated = None
        for cached in self._testbed.cache.read_copies(self._get_entry_name(origin), CachedCalls, _FORMAT):
            if self.is_up_to_date(cached):
                return cached
            outdated = outdated or cached
        return outdated

    def is_up_to_date(self, cached: CachedCalls) -> bool:
        """Return whether the environment and every file that some calls depend on are as they were."""
        if cached.environment_digest != self._environment_digest:
            return False
        return all(self.is_file_unchanged(cached, path) for path in cached.used)

    def is_file_unchanged(self, cached: CachedCalls, path: str) -> bool:
        """Return whether a file that the cached calls depend on is unchanged, ignoring its functions that did not run.

        Return False for a file that they do not depend on.
        """
        used = cached.used.get(path)
        return used is not None and used.digest == self._digest_file(path, used.functions)

    def make_entry(self, origin: Origin, calls: list[SeenCall], used: UsedCode) -> CachedCalls:
        """Return a cache record of the operator calls that the test file or script `origin` has just made.

        `used` gives the files that it imported or read and the lines that ran, which are hashed to detect later edits.
        If the earlier record is up to date, what it learnt by repeating calls outside their tests is kept.
        """
        paths = set(used.files)
        if isinstance(origin, TestFile):
            paths.add(origin.path)
            for folder in Path(origin.path).parents:
                # Those that are absent count too, as one may be added.
                paths.update(f"{folder.as_posix()}/{name}" for name in (*SETTINGS_FILES, "conftest.py"))

        used_files = {}
        for path in paths:
            functions = None
            if path.endswith(".py") and not is_test_code(path):
                spans = edits.function_spans(self._read(path))
                lines_run = used.lines.get(path, set())
                functions = [index for index, span in enumerate(spans) if not lines_run.isdisjoint(span)]
            used_files[path] = _UsedFile(self._digest_file(path, functions), functions)

        earlier = self.load(origin)
        rehearsals = earlier.rehearsals if earlier and self.is_up_to_date(earlier) else {}
        return CachedCalls(_FORMAT, calls, self._environment_digest, used_files, rehearsals)

    def save(self, origin: Origin, cached: CachedCalls) -> None:
        """Store the calls of a test file or a script, as valid for the present environment."""
        cached.environment_digest = self._environment_digest
        self._testbed.cache.write(self._get_entry_name(origin), cached)

    @cached_property
    def _environment_digest(self) -> str:
        """A digest of all that calls may depend on outside the project's code."""
        return digest_environment(self._testbed)

    def _digest_file(self, path: str, functions: Sequence[int] | None) -> str:
        """Return a hash of a file's bytes or, for Python, of its syntax, by which to detect later edits.

        `functions` lists the indices of the functions that ran, and the others are left out. With None, all count.
        """
        indices = None if functions is None else tuple(functions)
        if (path, indices) not in self._file_digests:
            if path.endswith(".py"):
                self._file_digests[path, indices] = edits.syntax_digest(self._read(path), indices)
            else:
                self._file_digests[path, indices] = file_digest(self._root / path)
        return self._file_digests[path, indices]

    def _read(self, path: str) -> bytes:
        """Return the bytes of a file of the project, which are empty if it cannot be read."""
        with suppress(OSError):
            return (self._root / path).read_bytes()
        return b""

    def _get_entry_name(self, origin: Origin) -> str:
        """Return the name of the record that holds the calls of a test file or a script on this hardware."""
        return f"calls-{digest_value([origin, self._testbed.environment.hardware])}"
