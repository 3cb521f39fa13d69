from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="how many seeds the corpus of planted faults is run with")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one at the end."""
    longest = ["bundled", "cluster", "gate_command", "gate_review", "perf_command", "costs", "correctness_command"]
    longest += ["check_options", "installed", "resilience", "corpus", "compiles", "ray"]
    ranks = {f"test_{name}": rank for rank, name in enumerate(longest)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))
