"""Every autotune config on its own. Tuning shows only the fastest, and runs each on the others' output."""

from collections.abc import Iterator

from ..backends.triton.autotuning import forcing_config
from .trial import Fault, NotApplicable, Trial

_NONE = "it launches no Triton kernel with several autotune configs"
_MOST_LISTED = 5


def check(trial: Trial) -> Iterator[Fault]:
    faults: list[Fault] = []
    index, choices = 0, 1
    while index < choices:
        with forcing_config(index, is_first_of_all=index == 0) as forced:
            call = trial.run()
        if not forced.choices:
            raise NotApplicable(_NONE)
        if detail := trial.objection(call):
            configs = " and ".join(forced.used)
            faults.append(
                Fault("bad autotune config", f"with {configs}, {detail}", call, severity=dict.fromkeys(forced.used, 1))
            )
        index, choices = index + 1, max(choices, forced.choices)
    # Where all of them are wrong, the configs are not the cause.
    if trial.is_right or len(faults) < choices:
        yield from faults[:_MOST_LISTED]
