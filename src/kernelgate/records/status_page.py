"""A page of shared memory on which a worker notes whose code it is running. Its supervisor reads it after a crash.

A message through the pipe would do, but a case changes hands hundreds of times.
"""

import mmap
import os

import msgspec
from msgspec.structs import replace

from ..redaction import escape
from .requests import Acting

_SIZE, _LENGTH_BYTES = 16384, 2
_LONGEST_TEXT = 1000


class StatusPage:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _SIZE)
        self._page = mmap.mmap(descriptor, _SIZE)

    @property
    def is_compiling(self) -> bool:
        return bool(self._page[-1])

    @is_compiling.setter
    def is_compiling(self, value: bool) -> None:
        self._page[-1] = value

    @property
    def is_signalling(self) -> bool:
        """Whether it is sending a signal. If it died so, then by its own hand."""
        return bool(self._page[-2])

    @is_signalling.setter
    def is_signalling(self, value: bool) -> None:
        self._page[-2] = value

    @property
    def calls(self) -> int:
        """A number that changes whenever a call begins or ends."""
        return self._page[-3]

    def note(self, acting: Acting) -> None:
        self._page[-3] = (self.calls + 1) % 256
        texts = {
            name: escape(getattr(acting, name))[:_LONGEST_TEXT] for name in ("circumstance", "remedy", "variation")
        }
        data = msgspec.msgpack.encode(replace(acting, **texts))
        self._page[: _LENGTH_BYTES + len(data)] = len(data).to_bytes(_LENGTH_BYTES) + data

    def read(self) -> Acting:
        length = int.from_bytes(self._page[:_LENGTH_BYTES])
        try:
            return msgspec.msgpack.decode(self._page[_LENGTH_BYTES : _LENGTH_BYTES + length], type=Acting)
        except (msgspec.DecodeError, UnicodeDecodeError):  # never written, or trampled
            return Acting("kernelgate")
