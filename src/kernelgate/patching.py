"""Replaces attributes of another library's module, class or object for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def patched(owner: object, /, **replacements: object) -> Iterator[None]:
    """Set attributes of `owner` inside the block, and restore them afterwards.

    An attribute that `owner` only inherited, or lacked, is deleted again, so that no copy of it hides the original.
    """
    with ExitStack() as undo:
        for name, replacement in replacements.items():
            is_its_own = name in vars(owner)
            original = vars(owner).get(name)
            setattr(owner, name, replacement)
            if is_its_own:
                undo.callback(setattr, owner, name, original)
            else:
                undo.callback(delattr, owner, name)
        yield
