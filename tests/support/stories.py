"""A change to a small project, with what the gate must make of it."""

from dataclasses import KW_ONLY, dataclass, field

from support.fake_device import DOUBLE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

SLOW, WRONG, HARMLESS = kernel_source(cost="cost(200)"), kernel_source("x * 3"), kernel_source("x * 2")
OTHER = {"mine/other.py": kernel_source(name="other"), MANIFEST: operator_entry() + operator_entry("other")}
HELPERS = "def twice(x): return x * {}\ndef sum_of_two(x): return x + x"
SHARING = OTHER | {
    "mine/helpers.py": HELPERS.format(2),
    DOUBLE: kernel_source("twice(x)", before="from .helpers import twice"),
}
SHARING["mine/other.py"] = kernel_source("helpers.sum_of_two(x)", name="other", before="from . import helpers")
CAUSES = ("reason", "gap", "fault", "check", "regressed", "undecided", "error")


@dataclass
class Story:
    """A change to a project, with the exit code that the gate must give it, and why.

    `Finished.assert_outcome` explains the causes, from `reason` to `error`. A story with a non-zero code needs one.
    """

    code: int
    # The change, and how its base differs from the starting files. `check_story` gives both to `Project.change`.
    change: dict | list
    base: dict | list = field(default_factory=dict)
    # Words that the console must show.
    says: str = ""
    reason: str | None = None
    _: KW_ONLY
    gap: str | None = None
    fault: str | None = None
    check: str | None = None
    regressed: str | None = None
    undecided: str | None = None
    error: str | None = None
    # Exactly the operators that must run, sorted and separated by spaces.
    ran: str | None = None
    # Further options for the gate.
    flags: str = ""


def check_story(tmp_path, story):
    """Gate a story's change to a project on the fake device, and assert all that the story expects."""
    project = FakeDeviceProject(tmp_path / "project", story.base)
    project.commit()
    project.change(story.change)
    assert_ends_as_told(project.gate(*story.flags.split()), story)


def assert_ends_as_told(finished, story):
    """Assert a finished gate's exit code, causes, words and operators against those that a story expects."""
    finished.assert_outcome(story.code, **{cause: getattr(story, cause) for cause in CAUSES})
    assert story.says in finished.stdout
    ran = " ".join(sorted({result["op"] for result in finished.run["results"] if not result.get("not_affected")}))
    assert story.ran in (None, ran), finished.stdout
