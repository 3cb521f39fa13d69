"""Without a GPU, adds to each measurement what its kernels cost once compiled for the target."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..records.measurement import GpuKernel, Measurement, Summary, Target
from ..records.metrics import MetricName
from ..records.requests import Compile, Measure, Reply, Timing
from ..records.tree import Tree

_COSTS: dict[MetricName, Callable[[GpuKernel], int]] = {
    "spills": lambda kernel: kernel.spills or 0,
    "slow_dots": lambda kernel: kernel.tensor_cores is False,
    "unpipelined": lambda kernel: kernel.pipelined is False,
    "slow_math": lambda kernel: bool(kernel.slow_math),
    "narrow_loads": lambda kernel: kernel.narrow_loads or 0,
}


@dataclass(frozen=True)
class Costing:
    target: Target | None
    # So that further turns and rounds compile nothing.
    _compiled: dict[tuple[Tree | None, tuple[bytes, ...]], Reply[list[GpuKernel]]] = field(default_factory=dict)

    def measure(self, slot: WorkerSlot, request: Measure, tree: Tree | None = None) -> Reply[Timing]:
        """Measure a case, and compile the launches that the interpreter recorded."""
        reply = slot.run(request, tree)
        if not (self.target and reply.answer and reply.answer.launches and reply.result.measurement):
            return reply
        if (key := (tree, tuple(reply.answer.launches))) not in self._compiled:
            self._compiled[key] = slot.run(Compile(request.case, request.seed, list(key[1]), self.target), tree)
        cost = self._compiled[key]
        if cost.answer is None:
            message = f"when compiled for {self.target}, {cost.result.message}"
            return replace(reply, result=replace(cost.result, message=message), answer=None)
        measurement = _with_costs(reply.result.measurement, cost.answer, self.target)
        return replace(reply, result=replace(reply.result, measurement=measurement))


def _with_costs(measurement: Measurement, compiled: list[GpuKernel], target: Target) -> Measurement:
    if not compiled:
        return measurement
    # Of one kernel's specialisations, the worst speaks for it.
    by_name = {it.name: it for it in sorted(compiled, key=_badness)}
    kernels = [
        replace(
            by_name[it.name], launches=it.launches, grid=it.grid, constants=it.constants, code=it.code, tiles=it.tiles
        )
        if it.name in by_name
        else it
        for it in measurement.kernels
    ]
    metrics = measurement.metrics.copy()
    metrics |= {name: Summary.exactly(sum(map(cost, by_name.values()))) for name, cost in _COSTS.items()}
    return replace(measurement, metrics=metrics, kernels=kernels, target=target)


def _badness(kernel: GpuKernel) -> list[int]:
    return [cost(kernel) for cost in _COSTS.values()]
