"""Which kind of device serves a GPU model."""

import pytest

from kernelgate.backends import kind_for_gpu_model
from kernelgate.errors import InfrastructureError


@pytest.mark.parametrize(("model", "platform"), [("AMD-Instinct-MI300X", "ROCm"), ("Intel-GPU-Max-1550", "XPU")])
def test_other_makers_gpus_are_refused_by_name(model, platform):
    with pytest.raises(InfrastructureError, match=f"no backend for {platform}"):
        kind_for_gpu_model(model)
