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
from ..records.adoption import is_pytest_file
from . import building
from .checkout import Base, copy_work_tree
from .files import Role
from .packages import digest_file


@dataclass(frozen=True)
class LoadedFiles:
    """What the operators load. Paths are from the project's root, or absolute for a library outside it."""

    # Ignored by git. Data may as well be a download or a cache.
    modules: Collection[str]
    libraries: Collection[str]
    data: Collection[str]
    # All the files that the operators import or read.
    sources: Collection[str]

    @property
    def built(self) -> set[str]:
        """The files that a build may have made."""
        return {*self.modules, *self.libraries, *self.data}


def find_stale_files(base: Base, loaded: LoadedFiles, say: Callable[[str], None]) -> dict[str, str]:
    """Return the loaded files that were built before the change edited their sources, each with a message for the user.

    This may build a copy of the work tree, which is announced through `say`.
    """
    outputs = sorted(path for path in loaded.built if (base.work_tree / path).is_file())
    suspects = {}
    for output in outputs:
        if edits := _list_edits_since_build(base, loaded, output):
            suspects[output] = edits
    in_project = {output: edits for output, edits in suspects.items() if not Path(output).is_absolute()}
    verified = _verify_by_rebuilding(base, in_project, say) if base.head.build and in_project else {}
    stale = {output: message for output, message in verified.items() if message}

    # An incremental build rewrites only some of the files, so any of them shows that there was one.
    build_times = [_modified_time(base, output) for output in outputs if output not in loaded.data]
    for output in suspects.keys() - verified.keys() - set(loaded.data):
        for edit in suspects[output]:
            is_build_source = edit not in loaded.sources and (base.work_tree / edit).exists()
            if is_build_source and _modified_time(base, edit) > max(build_times):
                stale[output] = (
                    f"{output} is older than {edit}, which the change edits; build the work tree again. "
                    "If that leaves the file alone, touch it, or name a `build` command that makes it"
                )
    return stale


def _list_edits_since_build(base: Base, loaded: LoadedFiles, output: str) -> list[str]:
    """List the changed files that the built file `output` may be made from, and that its last build may have missed.

    `base` describes the change, and `loaded` the libraries, sources and other files that the operators load.
    """
    edits = [path for path in base.files if _may_be_build_input(base, loaded, path, output)]
    if base.project and base.project.build != base.head.build:
        edits.append(os.path.relpath(base.head.manifest, base.work_tree))
    # A file that a cache restored has a new time. Libraries are spared this, or most changes would cost CI a build.
    is_same_as_base_build = base.is_built and digest_file(base.root / output) == digest_file(base.work_tree / output)
    if is_same_as_base_build and output not in loaded.libraries:
        return edits
    return [path for path in edits if _modified_time(base, path) > _modified_time(base, output)]


def _may_be_build_input(base: Base, loaded: LoadedFiles, path: str, output: str) -> bool:
    """Return whether the built file `output` may be made from the changed file `path`."""
    role = base.files[path]
    if Path(output).is_absolute():  # it may as well be someone else's library
        return role is Role.NATIVE_SOURCE
    if role is Role.PYTHON:
        is_cosmetic = path in base.edits and base.edits[path].is_cosmetic
        # Otherwise each edit of a wrapper would cost a build of its library.
        is_a_wrapper = output in loaded.libraries and path in loaded.sources
        return not (is_cosmetic or is_a_wrapper or is_pytest_file(path))
    is_git_metadata = any(part.startswith(".git") for part in Path(path).parts)
    return role in (Role.NATIVE_SOURCE, Role.BUILD_INPUT, Role.OTHER) and not is_git_metadata


def _modified_time(base: Base, path: str) -> int:
    """Return when a path in the work tree last changed, in nanoseconds.

    For a deleted file that is its folder's time, and for a submodule the time of its newest file.
    """
    file = base.work_tree / path
    if file.is_dir():
        return max(part.lstat().st_mtime_ns for part in (file, *file.rglob("*")))
    return next(place for place in (file, *file.parents) if place.exists()).stat().st_mtime_ns


def _verify_by_rebuilding(base: Base, suspects: dict[str, list[str]], say: Callable[[str], None]) -> dict[str, str]:
    """Build a copy of the work tree, and return for each suspect file why it is stale, or "" if it is not.

    `suspects` gives the edits that each file may have missed. Files that the build does not make are left out.
    """
    with closing(Janitor()) as janitor:
        folder = Path(tempfile.mkdtemp(prefix="kernelgate-change-")).resolve() / "tree"
        janitor.remove_later(str(folder.parent))

        def build(command: str, without: Collection[str]) -> dict[str, str]:
            """Build a copy of the work tree without the edits to some files, and digest each suspect file there."""
            # Always in one place, since builds record their own paths.
            shutil.rmtree(folder, ignore_errors=True)
            root = copy_work_tree(base, folder, without)
            building.build(command, root, sys.executable, janitor)
            return {output: digest_file(root / output) for output in suspects}

        assert base.head.build
        say(f"building a copy of the work tree, as {min(suspects)} may be stale: {base.head.build}")
        try:
            fresh = build(base.head.build, without=())
        except building.BuildFailed as failure:
            message = f"{min(suspects)} may be stale, and a copy of the work tree does not build: {failure}"
            return dict.fromkeys(suspects, message)
        messages = {output: "" for output in suspects if fresh[output]}
        differing = [output for output in messages if fresh[output] != digest_file(base.work_tree / output)]
        if not differing:
            return messages
        # The copy's place alone may have made them differ. They are stale only if the edits make a difference.
        edits = sorted({edit for output in differing for edit in suspects[output]})
        is_new_command = os.path.relpath(base.head.manifest, base.work_tree) in edits
        try:
            command = base.project.build if base.project and is_new_command else None
            earlier = build(command or base.head.build, without=edits)
        except building.BuildFailed:
            earlier = {}
    for output in differing:
        if earlier.get(output) != fresh[output]:
            messages[output] = (
                f"{output} is not what `build` makes now that the change edits {suspects[output][0]}; "
                "build the work tree again, and delete that file first if the build leaves it alone"
            )
    return messages
