"""Says how the judging of a run differs from command to command.

A stored plan holds only the command's name, so these rules are looked up by that name.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CommandRules:
    """The ways in which one command's runs are judged differently from the usual."""

    # It judges a change against a base. Fewer gaps pass then, and `[[accept]]` and --partial can excuse some.
    judges_a_change: bool = False
    # A failed case fails the run. If not, it leaves the run undecided.
    fails_with_a_case: bool = True
    # A case that went missing leaves the run undecided.
    requires_every_case: bool = False
    # It has done its job, and exits with 0, when its verdict is "fail".
    seeks_a_failure: bool = False
    # Offsets that overflow in a tensor which fits on a GPU fail a case, even without `max_elements`.
    seeks_overflows: bool = False


_RULES_BY_COMMAND = {
    "gate": CommandRules(judges_a_change=True),
    "explore": CommandRules(seeks_overflows=True),
    # A case that fails unmutated leaves the score in doubt, and says nothing of it.
    "mutate": CommandRules(fails_with_a_case=False),
    "compare": CommandRules(requires_every_case=True),
    # Its failure is a commit to blame.
    "bisect": CommandRules(seeks_a_failure=True),
}


def get_command_rules(command: str) -> CommandRules:
    """Return the flags that say how a subcommand, such as "gate" or "bisect", turns its results into a verdict.

    They say, for example, whether a failed case fails the run, and whether finding a failure counts as success.
    """
    return _RULES_BY_COMMAND.get(command, CommandRules())
