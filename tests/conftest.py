import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# Triton reads this as it is imported, which any test module may be the first to do.
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"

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
    "report/test_first_screen.py",
    "checks/test_library_kernels.py",
    "gate/test_bisecting.py",
    "adoption/test_comparison_idioms.py",
    "repository/test_ci_files.py",
    "execution/test_cancelling.py",
]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the tests that CI has no time for")
    parser.addoption("--seeds", type=int, default=1, help="how many seeds the corpus of planted faults is run with")
    parser.addoption(
        "--golden", type=Path, metavar="FOLDER", help="also compare the bundled operators with the .npz files there"
    )


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that need an option which was not given, and put the longest files first.

    In that order, no worker is left with a long file at the end.
    """
    left_out = {item for item in items if _needs_an_absent_option(item, config)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]

    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONGEST_FILES)}
    assert all(path.exists() for path in ranks), "LONGEST_FILES names a file that is gone"
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def _needs_an_absent_option(item, config):
    if item.get_closest_marker("thorough") and not config.getoption("--thorough"):
        return True
    return "golden" in item.fixturenames and not config.getoption("--golden")
