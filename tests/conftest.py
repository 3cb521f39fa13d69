import pytest
from hypothesis import settings
from support.paths import TESTS

pytest.register_assert_rewrite("support.stories")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

LONGEST_FILES = [
    "repository/test_bundled_project.py",
    "execution/test_cluster.py",
    "gate/test_gate_command.py",
    "gate/test_review.py",
    "run/test_perf_command.py",
    "backends/triton/test_costs.py",
    "run/test_correctness_command.py",
    "repository/test_installation.py",
    "adoption/test_adopt_command.py",
    "gate/test_adopted_tests.py",
    "checks/test_check_options.py",
    "execution/test_resilience.py",
    "gate/test_project_layouts.py",
    "checks/test_corpus.py",
    "execution/test_ray.py",
    "gate/test_gaps.py",
    "gate/test_verdicts.py",
    "gate/test_weakening.py",
    "run/test_changed_lines.py",
    "gate/test_selection.py",
    "explore/test_explore_and_mutate.py",
    "report/test_history_site.py",
    "checks/test_library_kernels.py",
    "gate/test_bisecting.py",
    "adoption/test_comparison_idioms.py",
    "repository/test_ci_files.py",
    "execution/test_cancelling.py",
]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the tests that CI has no time for")
    parser.addoption("--seeds", type=int, default=1, help="how many seeds the corpus of planted faults is run with")


def pytest_collection_modifyitems(config, items):
    """Put the longest files first, so that no worker is left with one at the end, and skip the thorough tests."""
    ranks = {TESTS / name: rank for rank, name in enumerate(LONGEST_FILES)}
    assert all(path.exists() for path in ranks), "LONGEST_FILES names a file that is gone"
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))
    for item in items:
        if item.get_closest_marker("thorough") and not config.getoption("--thorough"):
            item.add_marker(pytest.mark.skip("needs --thorough"))
