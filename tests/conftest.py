import pytest
from hypothesis import settings

pytest.register_assert_rewrite("stories")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the tests that CI has no time for")
    parser.addoption("--seeds", type=int, default=1, help="how many seeds the corpus of planted faults is run with")


def pytest_collection_modifyitems(config, items):
    """The longest files go first, so that no worker is left with one at the end."""
    longest = ["bundled", "cluster", "gate_command", "gate_review", "perf_command", "costs", "correctness_command"]
    longest += ["installed", "adopt", "adopted_gate", "check_options", "resilience", "gate_projects", "corpus", "ray"]
    longest += ["gate_gaps", "gate_verdicts", "gate_weakening", "changed_lines", "gate_selection"]
    longest += ["explore", "history_site", "libraries", "bisect", "adopt_idioms", "ci_files", "cancelling"]
    ranks = {f"test_{name}": rank for rank, name in enumerate(longest)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))
    for item in items:
        if item.get_closest_marker("thorough") and not config.getoption("--thorough"):
            item.add_marker(pytest.mark.skip("needs --thorough"))
