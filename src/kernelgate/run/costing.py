"""Without a GPU, compiles a measured case's kernels for the target, and adds their static costs to the measurement."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..records.measurement import GpuKernel, Measurement, Summary
from ..records.metrics import MetricName
from ..records.requests import Compile, Measure, Reply, TimingDetails
from ..records.targets import Target
from ..records.tree import Tree

# What one compiled kernel adds to each metric.
_COSTS: dict[MetricName, Callable[[GpuKernel], int]] = {
    "spills": lambda kernel: kernel.spills or 0,
    "slow_dots": lambda kernel: kernel.tensor_cores is False,
    "unpipelined": lambda kernel: kernel.pipelined is False,
    "slow_math": lambda kernel: bool(kernel.slow_math),
    "narrow_loads": lambda kernel: kernel.narrow_loads or 0,
}


@dataclass(frozen=True)
class CostMeasurer:
    """Measures cases, and adds what their interpreted kernels would cost once compiled, such as register spills."""

    # By the tree and the recorded launches, so that further turns and rounds compile nothing.
    _compiled: dict[tuple[Tree | None, tuple[bytes, ...]], Reply[list[GpuKernel]]] = field(default_factory=dict)

    def measure(self, slot: WorkerSlot, request: Measure, tree: Tree | None = None) -> Reply[TimingDetails]:
        """Have the worker `slot` take the measurement that `request` asks for, and return its reply.

        If the kernels ran in Triton's CPU interpreter, they are also compiled for the target GPU, and the flaws of that
        code, such as register spills, are added as metrics. `tree` is the copy of the project to run, by default the
        work tree.
        """
        target = slot.pool.targets.for_costs(request.case.operator.targets)
        reply = slot.run(request, tree, preferred_card=target)
        if not (
            target and target == reply.card and reply.answer and reply.answer.launches and reply.result.measurement
        ):
            return reply
        launches = reply.answer.launches
        key = (tree, tuple(launches))
        if key not in self._compiled:
            self._compiled[key] = slot.run(Compile(request.case, request.seed, list(launches), target), tree)
        compiled = self._compiled[key]
        if compiled.answer is None:
            message = f"when compiled for {target}, {compiled.result.message}"
            return replace(reply, result=replace(compiled.result, message=message), answer=None)
        measurement = _add_costs(reply.result.measurement, compiled.answer, target)
        return replace(reply, result=replace(reply.result, measurement=measurement))


def _add_costs(measurement: Measurement, compiled: list[GpuKernel], target: Target) -> Measurement:
    """Return a copy of `measurement` with what compiling its kernels for the GPU architecture `target` has shown.

    Its kernels get the properties of the `compiled` ones. Counts of flaws in their code, such as register spills and
    narrow loads, are summed over the kernels and added as metrics.
    """
    if not compiled:
        return measurement
    # Of one kernel's specialisations, the costliest stands for it.
    costliest = {kernel.name: kernel for kernel in sorted(compiled, key=_list_costs)}
    kernels = []
    for kernel in measurement.kernels:
        if kernel.name in costliest:
            kernel = replace(
                costliest[kernel.name],
                launches=kernel.launches,
                grid=kernel.grid,
                constants=kernel.constants,
                code=kernel.code,
                tiles=kernel.tiles,
            )
        kernels.append(kernel)
    metrics = measurement.metrics.copy()
    for name, cost in _COSTS.items():
        metrics[name] = Summary.exactly(sum(map(cost, costliest.values())))
    return replace(measurement, metrics=metrics, kernels=kernels, target=target)


def _list_costs(kernel: GpuKernel) -> list[int]:
    """Return a compiled kernel's count of each kind of inefficiency, register spills first, as a key for sorting."""
    return [cost(kernel) for cost in _COSTS.values()]
