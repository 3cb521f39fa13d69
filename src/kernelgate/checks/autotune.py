"""The `autotune` check: runs every Triton autotune config on its own.

Tuning shows only the fastest config, and runs each on the output of the others.
"""

from collections.abc import Iterator

from ..backends.triton.autotuning import forcing_config
from ..records.faults import FaultKind
from .trial import Fault, NotApplicable, Trial


def check(trial: Trial) -> Iterator[Fault]:
    """Force each autotune config in turn, and yield a fault for each one that gives a wrong answer."""
    faults: list[Fault] = []
    index = 0
    config_count = 1  # the calls show how many there are
    while index < config_count:
        with forcing_config(index, compile_others=index == 0) as forced:
            call = trial.run()
        if not forced.choices:
            raise NotApplicable("it launches no Triton kernel with several autotune configs")
        if detail := trial.describe_errors(call):
            detail = f"with {' and '.join(forced.used)}, {detail}"
            faults.append(Fault(FaultKind.BAD_AUTOTUNE_CONFIG, detail, call, severity=dict.fromkeys(forced.used, 1)))
        config_count = max(config_count, forced.choices)
        index += 1
    # Where all of them are wrong, the configs are not the cause.
    if trial.is_right or len(faults) < config_count:
        yield from faults
