"""Reads the mutants that a project declares to be equivalent, from a file beside its manifest."""

from pathlib import Path

from ..errors import UsageError
from .schema import Equivalents
from .toml_files import read_toml
from .validation import ManifestError, convert_checked

FILE_NAME = "equivalent-mutants.toml"


def read_equivalent_mutants(manifest: Path) -> dict[str, str]:
    """Return the kernel mutations that the project declares to change no result, as a dict from label to reason.

    They are read from equivalent-mutants.toml beside the manifest, which need not exist.
    """
    path = manifest.with_name(FILE_NAME)
    if not path.exists():
        return {}
    try:
        groups = convert_checked(read_toml(path), Equivalents, {}).equivalent
        for index, group in enumerate(groups):
            if not group.reason.strip():
                raise ManifestError(f"equivalent[{index}].reason", "expected why no input can tell these mutants apart")
    except ManifestError as mistake:
        raise UsageError(f"{path}: {mistake}") from None
    reasons = {}
    for group in groups:
        for label in group.mutants:
            # An arrow is hard to type, so "->" will do.
            reasons[" ".join(label.replace("->", "→").split())] = group.reason
    return reasons
