"""Holds the manifest's settings for the operators whose cases are found in adopted tests."""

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
    """The settings that the manifest gives to every adopted case of one operator."""

    # A case with all the entry's settings, and no parameters.
    template: Case
    # None if the manifest has no entry for the operator.
    allowances: Allowances | None = None

    @property
    def is_declared(self) -> bool:
        """Return whether the operator has an entry of its own in the manifest."""
        return self.allowances is not None

    def case(self, params: Params) -> Case:
        """Return this operator's case with these parameters, and the matching `xfail`, `waive` and `loosen` rules."""
        allowances = self.allowances.select(params) if self.allowances else {}
        return replace(self.template, params=params, **allowances)


@dataclass(frozen=True)
class Contracts:
    """The manifest's settings for all adopted operators."""

    # By the import path of the kernel.
    entries: dict[str, Contract]
    # The manifest's top-level settings, for an operator that has no entry.
    default: Contract

    def name_of(self, kernel: str) -> str:
        """Return the name of the operator whose kernel has this import path."""
        return self.of(kernel).template.operator.name

    def of(self, kernel: str) -> Contract:
        """Return the settings of the operator whose kernel has this import path, or the defaults if it has no entry."""
        if kernel in self.entries:
            return self.entries[kernel]
        operator = replace(self.default.template.operator, name=default_operator_name(kernel), kernel=Callee(kernel))
        return Contract(replace(self.default.template, operator=operator))


def default_operator_name(kernel: str) -> str:
    """Return the name of an operator that has no entry in the manifest: its import path, with dots only."""
    return kernel.replace(":", ".")


def choose_operator_name(kernel: str, taken: Collection[str]) -> str:
    """Choose a short name that is not taken for an operator's entry, such as `rms_norm` for `tinyops.norm:RMSNorm`."""
    module, _, attribute = kernel.partition(":")
    attribute = re.sub(r"^torch\.ops\.\w+\.|\.(apply|default)$", "", attribute)
    name = _WORD_BOUNDARY.sub("_", attribute).replace(".", "_").lower().strip("_")
    prefixed = [f"{part}_{name}" for part in reversed(module.split(".")) if part not in name]
    for candidate in (name, *prefixed):
        if candidate and candidate not in taken:
            return candidate
    return default_operator_name(kernel)
