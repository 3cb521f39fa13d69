"""Defines the GPU architectures that kernels can be compiled for, and the card that stands for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Target = Literal["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950"]

# What a machine without a GPU stands for, unless it is told otherwise.
DEFAULT_TARGET: Target = "sm_90"
# The check under which the launches for other GPUs are reported.
TARGETS_CHECK = "targets"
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
    # Only of AMD's cards.
    gfx: str = ""

    @property
    def is_amd(self) -> bool:
        """Whether the card is AMD's."""
        return bool(self.gfx)

    @property
    def arch(self) -> int | str:
        """The architecture as Triton names it, such as 90 or "gfx942"."""
        major, minor = self.capability
        return self.gfx or 10 * major + minor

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
    "gfx942": Card("AMD Instinct MI300X", (9, 4), 64 << 10, 304, 192, 4, 2048, gfx="gfx942"),
    "gfx950": Card("AMD Instinct MI355X", (9, 5), 160 << 10, 256, 288, 4, 2048, gfx="gfx950"),
}


@dataclass(frozen=True)
class TargetChoice:
    """What the command line says about targets. Each method adds an operator's own, which the manifest has `listed`."""

    # From `--target NAME`.
    flagged: tuple[Target, ...] = ()
    # Without a GPU, this takes the place of `flagged` if that is empty.
    default: Target | None = None
    # From `--target none`: nothing is compiled, whatever the manifest lists.
    is_off: bool = False

    def named(self, listed: Sequence[Target]) -> list[Target]:
        """Return the targets that the manifest or a flag names, for which launches are compiled on any machine."""
        return [] if self.is_off else list(dict.fromkeys([*listed, *self.flagged]))

    def without_gpu(self, listed: Sequence[Target]) -> list[Target]:
        """Return the targets on a machine without a GPU: the named ones, and the default unless they replace it."""
        named = self.named(listed)
        if self.is_off or self.flagged or not self.default or _are_all_amd(listed):
            return named
        return list(dict.fromkeys([self.default, *named]))

    def cards_to_emulate(self, listed: Sequence[Target]) -> list[Target]:
        """Return the cards that a machine without a GPU may pass for. It takes the first that the project accepts."""
        targets = self.without_gpu(listed) or list(listed)
        cards = [*targets, DEFAULT_TARGET] if _are_all_amd(targets) else [DEFAULT_TARGET, *targets]
        return list(dict.fromkeys(cards))

    def for_tests(self, listed: Sequence[Target]) -> Target | None:
        """Return the card that the project's tests run as without a GPU, if their launches are compiled for it."""
        card = self.cards_to_emulate(listed)[0]
        return card if card in self.without_gpu(listed) else None

    def for_costs(self, listed: Sequence[Target]) -> Target | None:
        """Return the target whose compiled costs are counted without a GPU. They are read from NVIDIA's code only."""
        targets = [*self.flagged, *self.without_gpu(listed)]
        return next((target for target in targets if not CARDS[target].is_amd), None)


def _are_all_amd(targets: Sequence[Target]) -> bool:
    """Return whether there are targets, and none of them is NVIDIA's."""
    return bool(targets) and all(CARDS[target].is_amd for target in targets)
