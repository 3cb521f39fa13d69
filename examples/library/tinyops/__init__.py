"""A few Triton operators. Nothing here, or in its tests, knows of kernelgate."""

from .cache import write_pages
from .losses import kl_div
from .norm import RMSNorm
from .rotate import rotate_pairs

__all__ = ["RMSNorm", "kl_div", "rotate_pairs", "write_pages"]
