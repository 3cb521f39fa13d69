"""The tests' own guard: an exit code that any failure could give is never accepted without its cause."""

import json

import pytest
from support.commands import Finished
from support.stories import Story, assert_ends_as_told


@pytest.fixture
def failed(tmp_path):
    """A gate that a crash has failed, beside a case whose wrong values the base has too."""
    crash = {"op": "a", "verdict": "failed", "findings": [{"check": "leaks", "verdict": "failed"}]}
    excused = {"op": "b", "verdict": "skipped", "findings": [{"check": "accuracy", "verdict": "failed"}]}
    (tmp_path / "run.json").write_text(json.dumps({"results": [crash, excused]}))
    return Finished(1, "failed", "", tmp_path)


def test_a_failing_story_without_a_cause_is_refused(failed):
    with pytest.raises(ValueError, match="say why"):
        assert_ends_as_told(failed, Story(1, {}, says="failed"))


def test_only_the_cause_that_failed_the_run_satisfies_a_story(failed):
    assert_ends_as_told(failed, Story(1, {}, check="leaks"))
    with pytest.raises(AssertionError):
        assert_ends_as_told(failed, Story(1, {}, check="accuracy"))
