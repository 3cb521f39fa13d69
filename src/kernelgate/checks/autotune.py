"""Every autotune config on its own. Tuning shows only the fastest, and runs each on the others' output."""

from collections.abc import Iterator

from ..backends.triton.autotuning import forcing_config, vouched_for
from .trial import Fault, NotApplicable, Trial

_NONE = "it launches no Triton kernel with several autotune configs"
_MOST_LISTED = 5


def check(trial: Trial) -> Iterator[Fault]:
    faults: list[Fault] = []
    index, choices, forms = 0, 1, None
    while index < choices and (faults or forms not in vouched_for):
        with forcing_config(index, is_first_of_all=index == 0) as forced:
            call = trial.run()
        if not forced.choices:
            raise NotApplicable(_NONE)
        if detail := trial.objection(call):
            faults.append(
                Fault(
                    "bad autotune config",
                    f"with {' and '.join(forced.used)}, {detail}",
                    call,
                    severity=dict.fromkeys(forced.used, 1),
                )
            )
        if index == 0 and None not in forced.forms and trial.subject.looseness == 1:
            forms = (trial.subject.operator.name, trial.subject.case.tf32, *forced.forms)
        index, choices = index + 1, max(choices, forced.choices)
    if forms and not faults:
        vouched_for.add(forms)
    # Where all of them are wrong, the configs are not the cause.
    if trial.is_right or len(faults) < choices:
        yield from faults[:_MOST_LISTED]
