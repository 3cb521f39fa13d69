"""Defines the copies of a project that workers import from, and what a case used of such a copy."""

from pathlib import Path

from msgspec import Struct

HEAD_COPY_SUFFIX = "__of_the_change"


def head_copy_path(file: Path) -> Path:
    """Return the path, beside the merge base's module `file`, at which to put the changed revision's version of it.

    A merge base without a manifest uses the changed revision's input-making and reference functions. It keeps its own
    version of their module too, since that may also hold a helper of its kernels.
    """
    return file.with_stem(file.stem + HEAD_COPY_SUFFIX)


class Edit(Struct, frozen=True):
    """A file that a change edits, with its digest on each side."""

    path: str
    # The digests in this tree and in the other side's tree. A digest is empty where the file is absent.
    own: str
    other: str


class Sources(Struct, frozen=True):
    """What a gate's worker needs in order to load its own side's code, and to prove that it did."""

    # The repository's top folder. Like every path here, it is relative to the project's root.
    top: str = "."
    # The repository's top-level packages and modules, which may also be installed as a copy.
    packages: tuple[str, ...] = ()
    # The packages that the change touches. For the others, one installed copy serves both sides.
    touched: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()


class Tree(Struct, frozen=True):
    """A copy of the project that a worker imports from."""

    root: str
    # The folders to import from, relative to the root.
    pythonpath: tuple[str, ...]
    # For a copy: the root of the work tree, from which nothing may be imported.
    work_tree_root: str | None = None
    # The Python interpreter of the tree's workers. None means the supervisor's own.
    python: str | None = None
    sources: Sources = Sources()
    # For a gate's base, a name that keeps its caches apart from the head's.
    revision: str | None = None
    # The top-level packages of the manifest's kernels. They count as the project's, even if they are only installed.
    kernel_packages: tuple[str, ...] = ()

    @property
    def needs_its_own_process(self) -> bool:
        """Return whether this checkout of the project cannot be imported in kernelgate's main process.

        That is so if it is a copy of the user's work tree, or names a Python interpreter of its own.
        """
        return bool(self.work_tree_root or self.python)


class Usage(Struct, frozen=True):
    """What one of an operator's functions uses of the project. Paths are relative to its root."""

    # The functions that ran, or that those refer to: the first line of each, by file.
    functions: dict[str, set[int]] = {}
    # The functions that ran while modules were being imported.
    on_import: dict[str, set[int]] = {}
    # The file of each module that the function imports, by the module's name.
    imported: dict[str, str] = {}
    # Whether one of those modules may import further modules by computed names.
    imports_by_name: bool = False
    # Whether one of `functions` may import a module by a computed name, even one that was not loaded during tracing.
    may_load_any_module: bool = False
    # The modules whose globals have changed since they were imported, as by a patch or a registration.
    mutated: set[str] = set()
    # The top-level names of the third-party packages that the function imports.
    packages: set[str] = set()
    # Files that the function opened, or named to a subprocess.
    read: set[str] = set()
    # Whether the function started one of the project's scripts in another process, where nothing is traced.
    starts_a_script: bool = False
    # Compiled libraries of the project. One that is installed outside it has an absolute path.
    binaries: set[str] = set()


class Footprint(Struct, frozen=True):
    """The functions and files of the project that one case uses, by the role of the code that uses them."""

    kernel: Usage
    inputs: Usage
    # The reference, truth, comparer and the project's own checks.
    judges: Usage
