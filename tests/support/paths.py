"""The folders that tests read."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
REPOSITORY = TESTS.parent
SAMPLES = TESTS / "samples"
RECORDED = TESTS / "recorded"
