"""Keeps the calls that a test file or a script made, for as long as all that it used stays the same."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from ...errors import KernelgateError
from ...execution.ray.bundle import platform_files
from ...manifest.test_files import SETTINGS_FILES
from ...records.adoption import Rehearsal, SeenCall, Used, is_test_code
from ...records.case import TestFile
from ...run import edits, surroundings
from ...run.outputs import state_folder
from ...run.sources import file_digest
from ...run.testbed import Testbed
from ...store import files

_FORMAT = 1
# A test file with its entry in the manifest, or a script's command line.
Origin = TestFile | str


class _UsedFile(msgspec.Struct, frozen=True):
    digest: str
    # The places among the file's functions of those that ran. None: all of it counts.
    functions: list[int] | None = None


class Learnt(msgspec.Struct):
    format: int
    calls: list[SeenCall]
    # A digest of all that the calls may depend on outside the project's code.
    circumstances: str
    used: dict[str, _UsedFile]
    # By `SeenCall.key`.
    rehearsals: dict[str, Rehearsal] = {}


class Cache:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed, self._root = testbed, testbed.project.root
        self._digests: dict[tuple[str, tuple[int, ...] | None], str] = {}

    def load(self, origin: Origin) -> Learnt | None:
        """Give what was last learnt, whether or not it still holds."""
        with suppress(KernelgateError):
            return files.read(self._path(origin), Learnt, _FORMAT)
        return None

    def is_fresh(self, learnt: Learnt) -> bool:
        return learnt.circumstances == self._circumstances and all(self.is_unchanged(learnt, it) for it in learnt.used)

    def is_unchanged(self, learnt: Learnt, path: str) -> bool:
        used = learnt.used.get(path)
        return used is not None and used.digest == self._digest(path, used.functions)

    def learn(self, origin: Origin, calls: list[SeenCall], used: Used) -> Learnt:
        """Make an entry for a run's calls. The rehearsals of an earlier run are kept, if nothing has changed since."""
        paths = set(used.files)
        if isinstance(origin, TestFile):  # with those that are absent, as one may be added
            folders = [folder.as_posix() for folder in Path(origin.path).parents]
            paths |= {origin.path, *(f"{at}/{name}" for at in folders for name in (*SETTINGS_FILES, "conftest.py"))}
        described = {}
        for path in paths:
            functions = None
            if path.endswith(".py") and not is_test_code(path):
                spans, ran = edits.function_spans(self._read(path)), used.lines.get(path, set())
                functions = [place for place, span in enumerate(spans) if not ran.isdisjoint(span)]
            described[path] = _UsedFile(self._digest(path, functions), functions)
        earlier = self.load(origin)
        rehearsals = earlier.rehearsals if earlier and self.is_fresh(earlier) else {}
        return Learnt(_FORMAT, calls, self._circumstances, described, rehearsals)

    def save(self, origin: Origin, learnt: Learnt) -> None:
        learnt.circumstances = self._circumstances
        with suppress(KernelgateError):  # the tests are then watched again
            files.write(self._path(origin), files.encode(learnt), durable=False)

    @cached_property
    def _circumstances(self) -> str:
        testbed, environment = self._testbed, self._testbed.environment
        variables = surroundings.variables()
        variables.pop("$CUDA_VISIBLE_DEVICES", None)
        return _digest_of(
            [
                (environment.versions, testbed.seed, testbed.options.timeout),
                (sorted(testbed.project.contracts.entries), testbed.project.pythonpath),
                sorted(variables.items()),
                sorted(surroundings.software(surroundings.import_path(), self._root).items()),
                [file_digest(path) for path in platform_files().values()],
            ]
        )

    def _digest(self, path: str, functions: Sequence[int] | None) -> str:
        key = path, None if functions is None else tuple(functions)
        if key not in self._digests:
            is_python = path.endswith(".py")
            self._digests[key] = (
                edits.syntax_digest(self._read(path), key[1]) if is_python else file_digest(self._root / path)
            )
        return self._digests[key]

    def _read(self, path: str) -> bytes:
        with suppress(OSError):
            return (self._root / path).read_bytes()
        return b""

    def _path(self, origin: Origin) -> Path:
        name = _digest_of([origin, self._testbed.environment.hardware])
        return state_folder(self._root) / "cache" / "calls" / f"{name}.json"


def _digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:24]
