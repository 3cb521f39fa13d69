"""Defines how large a call may grow before a kernel's offsets overflow or its grid is too large."""

from enum import StrEnum, auto

from msgspec import Struct

OFFSETS_CHECK = "offsets"
# Calls are grown until an input has this many elements, which is 128 GiB in 16 bits, or `max_elements` if that is more.
LARGEST_SIZE_TRIED = 1 << 36


class GrowthEnd(StrEnum):
    """Why a call was not grown any further."""

    # It is safe at the largest size that is tried.
    LARGEST_SIZE = auto()
    # The project's code or Triton refuses a larger call, or no GPU could hold it.
    REFUSED = auto()
    # A larger call silently reads or writes the wrong addresses.
    OVERFLOW = auto()
    # A larger call has more programs on an axis of its grid than CUDA allows.
    GRID = auto()
    # kernelgate could not run a larger call.
    UNKNOWN = auto()

    @classmethod
    def _missing_(cls, value: object) -> "GrowthEnd":
        """Return `UNKNOWN` for a stored value that this version does not define, so that the file still loads."""
        return cls.UNKNOWN


class SafeSize(Struct, frozen=True, omit_defaults=True):
    """How far one dimension of a case can grow. A call's size is the number of elements of its largest input."""

    # Such as "rows", "axis 0 of x" or "batch and length".
    dimension: str
    # The largest size that was found safe, and the next size that was tried, or 0 if there is none.
    elements: int
    next_elements: int
    end: GrowthEnd
    # What happened at that next size.
    detail: str = ""
    # The bytes of the largest tensor that a kernel was given there.
    next_bytes: int = 0

    @property
    def is_fault(self) -> bool:
        """Return whether the kernel itself goes wrong at the next size."""
        return self.end in (GrowthEnd.OVERFLOW, GrowthEnd.GRID)


def format_elements(count: int) -> str:
    """Return a number of elements for a reader, as a power of two if it is a large one: "2^31", "3,000,000,000"."""
    if count.bit_count() == 1 and count >= 1 << 16:
        return f"2^{count.bit_length() - 1}"
    return f"{count:,}"
