"""Without a GPU, adds to each measurement what its kernels cost once compiled for the target."""

from dataclasses import dataclass

from msgspec.structs import replace

from ...records.measurement import GpuKernel, Measurement, Summary, Target
from ...records.task import Reply, Task, Tree
from ...runner.pool import Lane

Compiled = dict[tuple[Tree | None, tuple[bytes, ...]], Reply]


@dataclass(frozen=True)
class CostingLane(Lane):
    target: Target | None
    # Shared by the lanes of a stage, so that further turns and rounds compile nothing.
    compiled: Compiled
    notes: list[str]

    def run(self, task: Task, tree: Tree | None = None) -> Reply:
        reply = super().run(task, tree)
        self.notes.extend(reply.remarks)
        if not (self.target and reply.launches and reply.result.measurement) or task.peer:
            return reply
        if (key := (tree, tuple(reply.launches))) not in self.compiled:
            compiling = replace(task, action="compile", launches=reply.launches, target=self.target)
            self.compiled[key] = super().run(compiling, tree)
        cost = self.compiled[key]
        self.notes.extend(cost.remarks)
        if cost.result.verdict != "passed":
            message = f"when compiled for {self.target}, {cost.result.message}"
            return replace(
                reply, result=replace(reply.result, verdict=cost.result.verdict, message=message, measurement=None)
            )
        measurement = _with_costs(reply.result.measurement, cost.kernels, self.target)
        return replace(reply, result=replace(reply.result, measurement=measurement))


def _with_costs(measurement: Measurement, compiled: list[GpuKernel], target: Target) -> Measurement:
    if not compiled:
        return measurement
    # Of one kernel's specialisations, the worst speaks for it.
    by_name = {it.name: it for it in sorted(compiled, key=lambda it: (it.spills or 0, it.tensor_cores is False))}
    kernels = [
        replace(
            by_name[it.name], launches=it.launches, grid=it.grid, constants=it.constants, code=it.code, tiles=it.tiles
        )
        if it.name in by_name
        else it
        for it in measurement.kernels
    ]
    metrics = measurement.metrics.copy()
    metrics["spills"] = Summary.exactly(sum(it.spills or 0 for it in by_name.values()))
    metrics["slow_dots"] = Summary.exactly(sum(it.tensor_cores is False for it in by_name.values()))
    return replace(measurement, metrics=metrics, kernels=kernels, target=target)
