"""Shares a worker's status with its supervisor through a page of memory, which can be read after a crash.

A message through the pipe would do, but the running party changes hundreds of times in a case.
"""

import mmap
import os

import msgspec
from msgspec.structs import replace

from ..redaction import escape_surrogates
from ..shortening import shorten
from .requests import BlameContext

_SIZE = 16384
# The page begins with the length of the encoded context, and the context follows.
_LENGTH_BYTES = 2
# The offsets of three single bytes at the page's end.
_COMPILING_FLAG, _SIGNALLING_FLAG, _CALL_COUNTER = -1, -2, -3
_LONGEST_TEXT = 1000


class StatusPage:
    """A memory-mapped file in which a worker records whose code it is running."""

    def __init__(self, descriptor: int) -> None:
        """Map the open file with this descriptor into memory, after setting its size."""
        os.ftruncate(descriptor, _SIZE)
        self._page = mmap.mmap(descriptor, _SIZE)

    @property
    def is_compiling(self) -> bool:
        """Return whether the worker is compiling a kernel."""
        return bool(self._page[_COMPILING_FLAG])

    @is_compiling.setter
    def is_compiling(self, value: bool) -> None:
        """Record whether the worker is compiling a kernel."""
        self._page[_COMPILING_FLAG] = value

    @property
    def is_signalling(self) -> bool:
        """Return whether the worker is sending a signal. If it died meanwhile, it killed itself."""
        return bool(self._page[_SIGNALLING_FLAG])

    @is_signalling.setter
    def is_signalling(self, value: bool) -> None:
        """Record whether the worker is sending a signal."""
        self._page[_SIGNALLING_FLAG] = value

    @property
    def call_counter(self) -> int:
        """Return a counter that changes whenever a call begins or ends in the worker."""
        return self._page[_CALL_COUNTER]

    def write_context(self, acting: BlameContext) -> None:
        """Write to shared memory whose code the worker is about to run, so that a crash or a hang can be blamed on it.

        `acting` names the party, such as the kernel or the reference, and the check. The call counter is advanced too.
        """
        self._page[_CALL_COUNTER] = (self.call_counter + 1) % 256
        texts = {
            name: shorten(escape_surrogates(getattr(acting, name)), _LONGEST_TEXT)
            for name in ("circumstance", "remedy", "variation")
        }
        data = msgspec.msgpack.encode(replace(acting, **texts))
        self._page[: _LENGTH_BYTES + len(data)] = len(data).to_bytes(_LENGTH_BYTES) + data

    def read(self) -> BlameContext:
        """Return whose code the worker last ran, such as the kernel's or the reference's, to blame for a crash.

        If the shared memory is empty or corrupted, the record blames kernelgate itself.
        """
        length = int.from_bytes(self._page[:_LENGTH_BYTES])
        try:
            return msgspec.msgpack.decode(self._page[_LENGTH_BYTES : _LENGTH_BYTES + length], type=BlameContext)
        except (msgspec.DecodeError, UnicodeDecodeError):  # never written, or corrupted
            return BlameContext("kernelgate")
