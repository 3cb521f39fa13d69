"""The mutants that a project takes to be equivalent, from a file beside its manifest."""

from pathlib import Path

from ..errors import UsageError
from .project import read_toml
from .schema import Equivalents
from .validation import Mistake, conformed

FILE_NAME = "equivalent-mutants.toml"


def equivalent_mutants(manifest: Path) -> dict[str, str]:
    """Give the reason for each, by its label."""
    if not (path := manifest.with_name(FILE_NAME)).exists():
        return {}
    try:
        groups = conformed(read_toml(path), Equivalents, {}).equivalent
        for index, group in enumerate(groups):
            if not group.reason.strip():
                raise Mistake(f"equivalent[{index}].reason", "expected why no input can tell these mutants apart")
    except Mistake as mistake:
        raise UsageError(f"{path}: {mistake}") from None
    # An arrow is hard to type, so "->" will do.
    return {" ".join(it.replace("->", "→").split()): group.reason for group in groups for it in group.mutants}
