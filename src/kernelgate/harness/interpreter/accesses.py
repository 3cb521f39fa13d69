"""Shows every address that interpreted kernels read, whether or not the value is then used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np


@contextmanager
def watching_loads(on_load: Callable[[np.ndarray], None]) -> Iterator[None]:
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def watched(builder: Any, pointers: Any, mask: Any, *others: Any) -> Any:
        on_load(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)])
        return load(builder, pointers, mask, *others)

    with patch.object(InterpreterBuilder, "create_masked_load", watched):
        yield
