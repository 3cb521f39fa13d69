"""A change to a small project, with what the gate must make of it."""

import json
from dataclasses import dataclass, field

from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

DOUBLE = "mine/double.py"
SLOW, WRONG, HARMLESS = kernel_source(cost="cost(200)"), kernel_source("x * 3"), kernel_source("x * 2")
OTHER = {"mine/other.py": kernel_source(name="other"), MANIFEST: operator_entry() + operator_entry("other")}
HELPERS = "def twice(x): return x * {}\ndef sum_of_two(x): return x + x"
SHARING = OTHER | {
    "mine/helpers.py": HELPERS.format(2),
    DOUBLE: kernel_source("twice(x)", before="from .helpers import twice"),
}
SHARING["mine/other.py"] = kernel_source("helpers.sum_of_two(x)", name="other", before="from . import helpers")


@dataclass
class Story:
    """The exit code that a change must get, and what the report must say. `ran` lists the operators that may run."""

    code: int
    change: dict
    base: dict = field(default_factory=dict)
    says: str = ""
    reason: str | None = None
    ran: str | None = None
    flags: str = ""


def check_story(tmp_path, story):
    project = FakeDeviceProject(tmp_path / "project", story.base)
    project.commit()
    project.change(story.change)
    finished = project.gate(*story.flags.split())
    assert finished.code == story.code, finished.stdout + finished.stderr
    assert story.says in finished.stdout
    results = json.loads((finished.out / "run.json").read_text())["results"]
    assert story.reason is None or story.reason in {each.get("reason") for each in results}, finished.stdout
    ran = " ".join(sorted({each["op"] for each in results if not each.get("not_affected")}))
    assert story.ran in (None, ran), finished.stdout
