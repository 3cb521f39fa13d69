"""Which of the leased GPUs a pool uses."""

from types import SimpleNamespace

from kernelgate.backends import device_kinds
from kernelgate.execution.pool import Pool
from kernelgate.execution.process.supervisor import TimeLimits
from kernelgate.execution.timeline import Timeline
from kernelgate.records.run import Environment
from kernelgate.records.tree import Tree


def test_of_two_gpu_models_in_one_machine_the_commoner_is_used():
    class Lease:
        node, slots = "here", 1

        def __init__(self, hardware):
            self.start = lambda slot, spec: Environment("cuda", hardware, "cupti")

    leases = [Lease("A100"), Lease("H100"), Lease("H100")]
    fleet = SimpleNamespace(leases=lambda: list(leases), set_aside=leases.remove, drop=None, incidents=[])
    pool = Pool(device_kinds()["cuda"], fleet, Tree("", ()), TimeLimits(1, 1), Timeline())
    assert (pool.choose_environment().hardware, len(leases)) == ("H100", 2)
    assert fleet.incidents == ["A GPU of another model was left out: A100"]
