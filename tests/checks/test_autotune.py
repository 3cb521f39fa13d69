"""The `autotune` check, which forces each config in turn."""

from support.projects import SampleProject

MANIFEST = """
    [ops.tuned]
    kernel = "many_configs:kernel"
    reference = "doubling:double"
    inputs = "doubling:inputs"
    correctness = [{ grid = { n = 16 } }]
"""
ONE_SOUND_CONFIG = """
    import torch, triton, triton.language as tl

    @triton.autotune([triton.Config({"SHIFT": shift}) for shift in range(8)], key=[])
    @triton.jit
    def _double(x_ptr, y_ptr, SHIFT: tl.constexpr):
        at = tl.arange(0, 16)
        tl.store(y_ptr + at, tl.load(x_ptr + at) * 2 + SHIFT)

    def kernel(x):
        y = torch.empty_like(x)
        _double[(1,)](x, y)
        return y
"""


def test_every_wrong_config_is_a_finding_so_that_old_ones_cannot_hide_a_new_one(tmp_path):
    project = SampleProject(tmp_path, MANIFEST)
    project.write("many_configs.py", ONE_SOUND_CONFIG)
    finished = project.kernelgate("correctness", "--workers", "0", "--check", "autotune")
    faults = [finding for finding in finished.result("tuned")["findings"] if finding["verdict"] == "failed"]
    assert finished.code == 1 and {fault["check"] for fault in faults} == {"autotune"}
    assert [f"SHIFT: {shift}" in fault["message"].replace("=", ": ") for shift, fault in enumerate(faults, 1)] == [
        True
    ] * 7
