"""Makes the seeds that a project asks torch to invent follow from the run's seed.

An operator such as dropout may pass `torch.seed()` to its kernel. With a seed from the operating system, no two of its
calls would agree, nor would a gate's two sides, and a test's later inputs would be others in every run.
"""

import random

import torch


def make_invented_seeds_repeatable() -> None:
    """Replace `torch.seed` for the rest of this process, with a version that derives each seed from the last one."""
    torch.seed = torch.random.seed = _advance_seed


def _advance_seed() -> int:
    """Seed torch's generators with a 64-bit number that depends only on their present seed, and return it."""
    seed = random.Random(torch.initial_seed()).getrandbits(64)
    torch.random.manual_seed(seed)
    return seed
