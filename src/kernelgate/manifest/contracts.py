"""What the manifest says of the operators whose cases are found in adopted tests."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from ..records.case import Callee, Case, Params
from .allowances import Allowances

# A new word begins at `Norm` in `RMSNorm` and at `JSD` in `LigerJSD`, but not inside `SwiGLU`, `MoE` or `DyT`.
_WORD_BOUNDARY = re.compile(r"(?<=[a-zA-Z0-9])(?=[A-Z][a-z])|(?<=[a-z]{3})(?=[A-Z]{2})")


@dataclass(frozen=True)
class Contract:
    """One operator's entry, less any cases of its own."""

    # A case with all the entry's settings, and no parameters.
    template: Case
    # None: the manifest has no entry for it.
    allowances: Allowances | None = None

    @property
    def is_declared(self) -> bool:
        return self.allowances is not None

    def case(self, params: Params) -> Case:
        """Give a case these parameters, and the entry's exceptions that match them."""
        exceptions = {}
        if self.allowances:
            exceptions = {name: self.allowances.of(name, params) for name in ("xfail", "waive", "loosen")}
        return replace(self.template, params=params, **exceptions)


@dataclass(frozen=True)
class Contracts:
    # By the import path of the kernel.
    entries: dict[str, Contract]
    # The manifest's own settings, for an operator that has no entry.
    default: Contract

    def name_of(self, kernel: str) -> str:
        return self.of(kernel).template.operator.name

    def of(self, kernel: str) -> Contract:
        """Give an operator's contract."""
        if kernel in self.entries:
            return self.entries[kernel]
        operator = replace(self.default.template.operator, name=default_name(kernel), kernel=Callee(kernel))
        return Contract(replace(self.default.template, operator=operator))


def default_name(kernel: str) -> str:
    """Name an operator that has no entry."""
    return kernel.replace(":", ".")


def name_for(kernel: str, taken: Collection[str]) -> str:
    """Choose a short name for an entry: `rms_norm` for `tinyops.norm:RMSNorm`."""
    module, _, attribute = kernel.partition(":")
    attribute = re.sub(r"^torch\.ops\.\w+\.|\.(apply|default)$", "", attribute)
    name = _WORD_BOUNDARY.sub("_", attribute).replace(".", "_").lower().strip("_")
    for candidate in (name, *(f"{part}_{name}" for part in reversed(module.split(".")) if part not in name)):
        if candidate and candidate not in taken:
            return candidate
    return default_name(kernel)
