"""Notices a generated or compiled file of the work tree that was built before the change edited what it is made from.

Times alone cannot tell, since most edits concern no output and an incremental build leaves those outputs alone. So
where they raise a doubt, the manifest's `build` command settles it in a copy of the work tree.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..execution.process.janitor import Janitor
from . import building
from .checkout import Base, copy_work_tree
from .files import Role
from .impact import is_a_test
from .packages import digest


@dataclass(frozen=True)
class Loaded:
    """What the operators load. Paths are from the project's root, or absolute for a library outside it."""

    # Ignored by git. Data may as well be a download or a cache.
    modules: Collection[str]
    libraries: Collection[str]
    data: Collection[str]
    # All the files that they import or read.
    sources: Collection[str]


def stale_files(base: Base, loaded: Loaded, say: Callable[[str], None]) -> dict[str, str]:
    """Give each stale file the message that says why."""
    outputs = sorted(
        path for path in {*loaded.modules, *loaded.libraries, *loaded.data} if (base.work_tree / path).is_file()
    )
    doubts = {output: edits for output in outputs if (edits := _edits_since(base, loaded, output))}
    inside = {output: edits for output, edits in doubts.items() if not Path(output).is_absolute()}
    settled = _by_building(base, inside, say) if base.head.build and inside else {}
    stale = {output: message for output, message in settled.items() if message}
    # An incremental build rewrites only some of the files, so any of them shows that there was one.
    built = [_modified(base, output) for output in outputs if output not in loaded.data]
    for output in doubts.keys() - settled.keys() - set(loaded.data):
        for edit in doubts[output]:
            if edit not in loaded.sources and (base.work_tree / edit).exists() and _modified(base, edit) > max(built):
                stale[output] = (
                    f"{output} is older than {edit}, which the change edits; build the work tree again. "
                    "If that leaves the file alone, touch it, or name a `build` command that makes it"
                )
    return stale


def _edits_since(base: Base, loaded: Loaded, output: str) -> list[str]:
    """List the changed files that an output may be made from, and may not have been."""
    edits = [path for path in base.files if _may_be_an_input(base, loaded, path, output)]
    if base.project and base.project.build != base.head.build:
        edits.append(os.path.relpath(base.head.manifest, base.work_tree))
    # A file that a cache restored has a new time. Libraries are spared this, or most changes would cost CI a build.
    is_the_bases = base.is_built and digest(base.root / output) == digest(base.work_tree / output)
    if is_the_bases and output not in loaded.libraries:
        return edits
    return [path for path in edits if _modified(base, path) > _modified(base, output)]


def _may_be_an_input(base: Base, loaded: Loaded, path: str, output: str) -> bool:
    role = base.files[path]
    if Path(output).is_absolute():  # it may as well be someone else's library
        return role is Role.NATIVE_SOURCE
    if role is Role.PYTHON:
        is_cosmetic = path in base.edits and base.edits[path].is_cosmetic
        # Otherwise each edit of a wrapper would cost a build of its library.
        is_a_wrapper = output in loaded.libraries and path in loaded.sources
        return not (is_cosmetic or is_a_wrapper or is_a_test(path))
    is_for_the_forge = any(part.startswith(".git") for part in Path(path).parts)
    return role in (Role.NATIVE_SOURCE, Role.BUILD_INPUT, Role.OTHER) and not is_for_the_forge


def _modified(base: Base, path: str) -> int:
    """Give the time of a file's last change. For a deleted file, that is its folder's; for a submodule, its newest."""
    file = base.work_tree / path
    if file.is_dir():
        return max(part.lstat().st_mtime_ns for part in (file, *file.rglob("*")))
    return next(place for place in (file, *file.parents) if place.exists()).stat().st_mtime_ns


def _by_building(base: Base, doubts: dict[str, list[str]], say: Callable[[str], None]) -> dict[str, str]:
    """Say why each output is stale, or nothing if it is not. Those that the build does not make are left out."""
    with closing(Janitor()) as janitor:
        folder = Path(tempfile.mkdtemp(prefix="kernelgate-change-")).resolve() / "tree"
        janitor.remove_later(str(folder.parent))

        def build(command: str, without: Collection[str]) -> dict[str, str]:
            # Always in one place, since builds record their own paths.
            shutil.rmtree(folder, ignore_errors=True)
            root = copy_work_tree(base, folder, without)
            building.build(command, root, sys.executable, janitor)
            return {output: digest(root / output) for output in doubts}

        assert base.head.build
        say(f"building a copy of the work tree, as {min(doubts)} may be stale: {base.head.build}")
        try:
            fresh = build(base.head.build, without=())
        except building.BuildFailed as failure:
            return dict.fromkeys(
                doubts, f"{min(doubts)} may be stale, and a copy of the work tree does not build: {failure}"
            )
        found = {output: "" for output in doubts if fresh[output]}
        differing = [output for output in found if fresh[output] != digest(base.work_tree / output)]
        if not differing:
            return found
        # The copy's place alone may have made them differ. They are stale only if the edits make a difference.
        edits = sorted({edit for output in differing for edit in doubts[output]})
        is_new_command = os.path.relpath(base.head.manifest, base.work_tree) in edits
        try:
            command = base.project.build if base.project and is_new_command else None
            earlier = build(command or base.head.build, without=edits)
        except building.BuildFailed:
            earlier = {}
    for output in differing:
        if earlier.get(output) != fresh[output]:
            found[output] = (
                f"{output} is not what `build` makes now that the change edits {doubts[output][0]}; "
                "build the work tree again, and delete that file first if the build leaves it alone"
            )
    return found
