"""Whether two revisions gave the same answer, from a sample of each."""

import math
from collections.abc import Mapping, Sequence

# Well above the rounding of any 16-bit kernel. A difference is only a reason to ask the reference.
_TOLERATED = 0.05


def samples_differ(base: Mapping[str, Sequence[float]], head: Mapping[str, Sequence[float]]) -> bool:
    return base.keys() != head.keys() or any(_differ(base[name], head[name]) for name in base)


def _differ(base: Sequence[float], head: Sequence[float]) -> bool:
    finite = [abs(value) for value in base if math.isfinite(value)]
    usual = math.fsum(finite) / max(len(finite), 1)
    return not all(
        math.isclose(old, new, rel_tol=_TOLERATED, abs_tol=_TOLERATED * usual) or (math.isnan(old) and math.isnan(new))
        for old, new in zip(base, head, strict=True)
    )
