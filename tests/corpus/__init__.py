"""Planted faults, each beside its sound twin, and sound kernels that a careless check would flag."""

import importlib
import inspect
from dataclasses import dataclass
from functools import partial

MODULES = [
    *("accuracy", "memory", "layout", "side_effects", "autograd", "values", "concurrency", "sizes"),
    *("narrow", "quantisers", "choosing", "idioms", "serving", "sound", "signatures", "hiding", "registered"),
]
ENTRIES = []


@dataclass
class Entry:
    function: object
    reference: object
    inputs: object
    # The check that must fail, and words of its message. None for a kernel that is only sound.
    check: str | None = None
    says: str = ""
    grid: str = 'dtype = "float32"'
    more: str = ""
    devices: tuple = ("cpu", "cuda")

    def __post_init__(self):
        self.name = self.function.__name__.lstrip("_")
        self.faulty, self.sound = partial(self.function, fault=True), partial(self.function, fault=False)
        if "fault" not in inspect.signature(self.function).parameters:
            self.sound = self.function

    def manifest(self):
        path = f"{self.function.__module__}:{self.name}"
        return "".join(
            f'[ops.{self.name}-{side}]\nkernel = "{path}.{side}"\nreference = "{path}.reference"\n'
            f'inputs = "{path}.inputs"\n{self.more}\n'
            f"[[ops.{self.name}-{side}.correctness]]\ngrid = {{ {self.grid} }}\ndevices = {list(self.devices)}\n"
            for side in (("faulty", "sound") if self.check else ("sound",))
        )


def entry(*args, **kwargs):
    def register(function):
        ENTRIES.append(Entry(function, *args, **kwargs))
        return ENTRIES[-1]

    return register


def where(is_possible):
    """The devices of an entry that some versions of torch or Triton cannot express."""
    return ("cpu", "cuda") if is_possible else ()


def entries():
    for module in MODULES:
        importlib.import_module(f"{__name__}.{module}")
    return ENTRIES
