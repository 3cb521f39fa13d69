"""Defines what a `CallWatcher` reports: calls and the kernel launches under them, and the listener that gets them."""

from dataclasses import dataclass, field
from typing import Any

from ...harness.inputs import Inputs
from .callees import CalleeInfo
from .references.tape import TapeValue


@dataclass(frozen=True)
class WatchedLaunch:
    """One launch of a Triton kernel, or one call of a custom operator or of the project's compiled extension."""

    name: str
    # Only for a Triton kernel: its constexpr arguments, and the whole numbers among its other arguments.
    constants: tuple[tuple[str, bool | int | str | None], ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()
    uses_tf32: bool = False


@dataclass(eq=False)
class WatchedCall:
    """One call of something that has an import path. It is an operator's call if kernels were launched under it."""

    path: str
    # Counts the calls of that path, from 1.
    number: int
    callee: CalleeInfo
    # The names of the arguments that were passed by position.
    positional_names: list[str]
    # Each once, in order.
    launches: dict[WatchedLaunch, None] = field(default_factory=dict)
    # The calls inside this one that launched kernels, as far as they were watched.
    inner_calls: list["WatchedCall"] = field(default_factory=list)
    # Only with a tape: the call's input tensors, and those that it returned or wrote, by name.
    input_values: dict[str, TapeValue] = field(default_factory=dict)
    result_values: dict[str, TapeValue] = field(default_factory=dict)

    @property
    def module_name(self) -> str:
        """The module part of the import path `module:name`."""
        return self.path.partition(":")[0]


class CallListener:
    """Receives each call that a `CallWatcher` sees. The `inputs` hold the caller's own tensors, not copies."""

    # Whether the test is to go on past failed assertions.
    ignores_failed_assertions = False

    def before_call(self, call: WatchedCall, inputs: Inputs) -> None:
        """Do nothing. Subclasses override this to see each intercepted call and its arguments before it is made."""

    def after_call(self, call: WatchedCall, inputs: Inputs, returned: Any) -> Any:
        """Return an intercepted call's result, `returned`, unchanged. Subclasses override this to log or replace it."""
        return returned
