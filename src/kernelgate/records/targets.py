"""Defines the GPU architectures that kernels can be compiled for, and the card that stands for each."""

from dataclasses import dataclass
from typing import Literal

Target = Literal["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950"]

# What a machine without a GPU stands for, unless it is told otherwise.
DEFAULT_TARGET: Target = "sm_90"
# The most threads that one program can have, on every target.
MAX_THREADS = 1024


@dataclass(frozen=True)
class Card:
    """The properties of one GPU model, as torch and Triton report them."""

    name: str
    # What `torch.cuda.get_device_capability` returns, which it does on ROCm too.
    capability: tuple[int, int]
    # The most shared memory that one program can have.
    shared_bytes: int
    multiprocessors: int
    memory_gb: int
    l2_cache_mb: int
    threads_per_multiprocessor: int
    is_amd: bool = False

    @property
    def warp_size(self) -> int:
        """The number of threads in a warp."""
        return 64 if self.is_amd else 32


CARDS: dict[Target, Card] = {
    "sm_75": Card("Tesla T4", (7, 5), 64 << 10, 40, 16, 4, 1024),
    "sm_80": Card("NVIDIA A100-SXM4-80GB", (8, 0), 163 << 10, 108, 80, 40, 2048),
    "sm_86": Card("NVIDIA A10", (8, 6), 99 << 10, 72, 24, 6, 1536),
    "sm_89": Card("NVIDIA L40S", (8, 9), 99 << 10, 142, 48, 96, 1536),
    "sm_90": Card("NVIDIA H100 80GB HBM3", (9, 0), 227 << 10, 132, 80, 50, 2048),
    "sm_100": Card("NVIDIA B200", (10, 0), 227 << 10, 148, 180, 126, 2048),
    "sm_120": Card("NVIDIA GeForce RTX 5090", (12, 0), 99 << 10, 170, 32, 96, 1536),
    "gfx942": Card("AMD Instinct MI300X", (9, 4), 64 << 10, 304, 192, 4, 2048, is_amd=True),
    "gfx950": Card("AMD Instinct MI355X", (9, 5), 160 << 10, 256, 288, 4, 2048, is_amd=True),
}
