"""What one case or module does to the process's settings reaches no other case."""

import pytest
from support.fake_device import DOUBLE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

LEFT_BEHIND = {
    "os.environ['LEFT'] = '1'": "'LEFT' in os.environ",
    "os.chdir('/')": "os.getcwd() == '/'",
    "torch.set_default_dtype(torch.float64)": "torch.empty(1).dtype == torch.float64",
    "torch.set_default_device('meta')": "torch.empty(1).is_meta",
    "torch.backends.cudnn.benchmark = True": "torch.backends.cudnn.benchmark",
    "torch.backends.cuda.enable_flash_sdp(False)": "not torch.backends.cuda.flash_sdp_enabled()",
    "torch.use_deterministic_algorithms(True)": "torch.are_deterministic_algorithms_enabled()",
    "torch.set_flush_denormal(True)": "__import__('sys').float_info.min / 2 == 0",
    "torch.set_grad_enabled(False)": "not torch.is_grad_enabled()",
    "torch.set_autocast_enabled('cpu', True)": "torch.is_autocast_enabled('cpu')",
    "torch.set_float32_matmul_precision('medium')": "torch.get_float32_matmul_precision() != 'highest'",
    "torch.backends.fp32_precision = 'tf32'": "torch.backends.cudnn.allow_tf32",
    "torch.backends.disable_global_flags()": "torch.backends.flags_frozen()",
}


@pytest.mark.parametrize("when", ["on import", "in a call"])
def test_no_case_sees_what_another_left(tmp_path, when):
    files, manifest = {}, ""
    for index, (change, is_seen) in enumerate(LEFT_BEHIND.items()):
        place = {"before": f"import os\n{change}"} if when == "on import" else {"before": "import os", "cost": change}
        files[f"mine/a{index}.py"] = kernel_source(name=f"a{index}", **place)
        files[f"mine/b{index}.py"] = kernel_source(name=f"b{index}", cost=f"assert not ({is_seen})", before="import os")
        manifest += operator_entry(f"a{index}") + operator_entry(f"b{index}")
    finished = FakeDeviceProject(tmp_path / "p", files | {MANIFEST: manifest}).kernelgate("correctness", "--quick")
    assert [it["message"] for it in finished.run["results"] if it["op"][0] == "b"] == [""] * len(LEFT_BEHIND)


def test_what_a_module_set_on_import_holds_for_each_operator_that_imports_it(tmp_path):
    files = {"mine/setup.py": "import os\nos.environ['FACTOR'] = '2'"}
    for op in ("double", "other"):
        files[f"mine/{op}.py"] = kernel_source(
            "x * int(os.environ['FACTOR'])", name=op, before="import os\nfrom . import setup"
        )
    files[MANIFEST] = operator_entry(correctness="grid.n = [1, 2]") + operator_entry("other")
    project = FakeDeviceProject(tmp_path / "p", files)
    project.commit()
    assert {it["verdict"] for it in project.gate().run["results"]} == {"passed", "unchanged"}


def test_a_peer_cannot_touch_the_kernels_figures(tmp_path):
    files = {"mine/peer.py": kernel_source(before="from . import double as ours\nours.US = 121")}
    files[DOUBLE] = kernel_source(cost="cost(US)", before="US = 100")
    files[MANIFEST] = operator_entry(more='peers.rival = "mine.peer:double"', perf="grid.n = [1, 2]")
    results = FakeDeviceProject(tmp_path / "p", files).kernelgate("perf").run["results"]
    assert [it["measurement"]["metrics"]["device_us"]["p50"] for it in results] == [100, 100]
    assert all("measurement" in it["peers"]["rival"] for it in results)
