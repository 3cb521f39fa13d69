"""Compares the inputs that the two sides make for a case, by the digests that a `DigestInputs` request returns."""

from collections import defaultdict
from enum import Enum, auto

from ..records.case import argument_of

# By the name of each argument, or of each part of one: a digest of its metadata, then a space and one of its values.
# The second digest is left out where the values say nothing.
Digests = dict[str, str]


class Aspect(Enum):
    """How much of an argument is compared."""

    # A tensor's layout, shape, strides, dtype and `requires_grad`, or the value of a plain scalar.
    METADATA = auto()
    METADATA_AND_VALUES = auto()


def match_renamed_arguments(old: Digests, new: Digests) -> dict[str, str]:
    """Detect a kernel's renamed arguments from the digests of two sides' inputs, and map old names to new.

    A removed argument matches an added one with the same values, or failing that, the same shape, dtype and layout.
    """
    renamed: dict[str, str] = {}
    for aspect in (Aspect.METADATA_AND_VALUES, Aspect.METADATA):
        before, after = _group_by_argument(old, aspect), _group_by_argument(new, aspect)
        for old_name in before:
            if old_name in after or old_name in renamed:
                continue
            unmatched = [name for name in after if name not in before and name not in renamed.values()]
            alike = [name for name in unmatched if after[name] == before[old_name]]
            if alike:
                renamed[old_name] = alike[0]
    return renamed


def find_changed_inputs(old: Digests, new: Digests) -> list[str]:
    """List the inputs that were added or removed, or that differ in metadata or in values that both sides know."""
    return [name for name in old | new if _has_changed(name, old, new, Aspect.METADATA_AND_VALUES)]


def find_changed_metadata(old: Digests, new: Digests) -> list[str]:
    """List the old inputs that were removed or have other metadata, such as another shape or dtype."""
    return [name for name in old if _has_changed(name, old, new, Aspect.METADATA)]


def _has_changed(name: str, old: Digests, new: Digests, aspect: Aspect) -> bool:
    """Return whether the input `name` is missing from, or differs between, two dicts of input digests.

    `aspect` says whether to compare only metadata, such as shape and dtype, or values too. Values without a digest
    count as unchanged.
    """
    if name not in old or name not in new:
        return True
    pairs = zip(_select_digests(old[name], aspect), _select_digests(new[name], aspect), strict=False)
    return any(before != after for before, after in pairs)


def _group_by_argument(digests: Digests, aspect: Aspect) -> dict[str, list[list[str]]]:
    """Group a call's input digests by argument name, since an argument such as a list of tensors has several.

    `aspect` says whether to keep only the digests of metadata, such as shape and dtype, or those of values too.
    """
    parts = defaultdict(list)
    for name, digest in digests.items():
        parts[argument_of(name)].append(_select_digests(digest, aspect))
    return dict(parts)


def _select_digests(fingerprint: str, aspect: Aspect) -> list[str]:
    """Split an input's fingerprint, "<metadata digest> <values digest>", into a list of the digests to compare.

    `aspect` says whether that is only the metadata's digest or both.
    """
    digests = fingerprint.split()
    return digests[:1] if aspect is Aspect.METADATA else digests
