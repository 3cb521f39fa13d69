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
    "gate/test_adopted_tests.py",
    "execution/test_cluster.py",
    "gate/test_gaps.py",
    "checks/test_corpus.py",
    "adoption/test_adopt_command.py",
    "gate/test_project_layouts.py",
    "adoption/test_comparison_idioms.py",
    "explore/test_explore_and_mutate.py",
    "gate/test_verdicts.py",
    "adoption/test_running_tests.py",
    "report/test_history_site.py",
    "repository/test_installation.py",
    "execution/test_hosts.py",
    "gate/test_review.py",
    "gate/test_selection.py",
    "execution/test_several_gpus.py",
    "gate/test_weakening.py",
    "checks/test_library_kernels.py",
    "backends/triton/test_cache_keys.py",
    "report/test_first_screen.py",
    "gate/test_bisecting.py",
    "repository/test_bundled_project.py",
    "backends/triton/test_compiling.py",
    "run/test_changed_lines.py",
    "watch/test_watch_command.py",
    "backends/triton/test_costs.py",
    "gate/test_gate_command.py",
    "gate/test_selection_property.py",
    "report/test_history_commands.py",
    "run/test_perf_command.py",
    "execution/test_resilience.py",
    "run/test_correctness_command.py",
    "run/test_project_tests.py",
    "execution/test_ray.py",
    "report/test_run_reports.py",
    "checks/test_offsets.py",
    "execution/test_cancelling.py",
    "store/test_remote_store.py",
    "run/test_baseline.py",
    "run/test_sharding.py",
    "repository/test_ci_files.py",
    "checks/test_check_options.py",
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
