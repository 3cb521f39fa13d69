"""Which changes of dependency pins count, in each format and through the gate."""

import json

import pytest
from support.fake_device import DOUBLE, FakeDeviceProject, kernel_source

from kernelgate.gate import pins

UV = """requires-python = ">=3.11"
[[package]]
name = "mine"
version = "1.0"
source = { editable = "." }
[[package]]
name = "torch"
version = "2.11.0"
source = { registry = "https://index.invalid/cu128" }
wheels = [{ hash = "sha256:aaa" }]
[[package]]
name = "pluggy"
version = "1.5"
"""
POETRY = '[[package]]\nname = "Py_Test"\nversion = "8.0"\n[metadata]\ncontent-hash = "aaa"'
PYLOCK = (
    '[[packages]]\nname = "mine"\nversion = "1.0"\ndirectory.path = "."\n[[packages]]\nname = "triton"\nversion = "3.6"'
)
PIXI = """packages:
- conda: https://channel.invalid/linux-64/pytorch-gpu-2.5.1-cuda126_310.conda
- pypi: https://index.invalid/ab/flash_attn-2.7-cp311-cp311-linux_x86_64.whl
- pypi: ./
  name: mine
  version: 1.0
"""
PYPROJECT = """[project]
version = "1.0"
requires-python = ">=3.11"
dependencies = ["torch>=2.7"]
optional-dependencies.docs = ["sphinx==7"]
[dependency-groups]
dev = [{ include-group = "lint" }, "hypothesis==6"]
[tool.poetry.group.test.dependencies]
scipy = { version = "^1.11" }
[[tool.uv.index]]
url = "https://index.invalid/cu128"
"""
SETUP = 'V = "3.6"\ndef needs(): return ["einops>=0.7", f"triton=={V}"]\nsetup(version="1.0", install_requires=needs())'
PIPFILE_LOCK = json.dumps({"_meta": {"hash": "aaa"}, "default": {"torch": {"version": "==2.7"}}})


@pytest.mark.parametrize(
    ("name", "text", "old", "new", "changed"),
    [
        ("uv.lock", UV, '"1.0"', '"1.1"', ""),
        ("uv.lock", UV, "aaa", "bbb", ""),
        ("uv.lock", UV, "2.11.0", "2.12.0", "torch"),
        ("uv.lock", UV, "cu128", "cu130", "torch"),
        ("uv.lock", UV, "3.11", "3.12", "python"),
        ("uv.lock", UV, "[[package]]", "<<<<<<<", pins.ANYTHING),
        ("poetry.lock", POETRY, "aaa", "bbb", ""),
        ("poetry.lock", POETRY, "8.0", "9.0", "py-test"),
        ("pylock.toml", PYLOCK, "1.0", "1.1", ""),
        ("pylock.gpu.toml", PYLOCK, "3.6", "3.7", "triton"),
        ("pixi.lock", PIXI, "version: 1.0", "version: 1.1", ""),
        ("pixi.lock", PIXI, "cuda126", "cuda129", "pytorch-gpu"),
        ("pixi.lock", PIXI, "2.7", "2.8", "flash-attn"),
        ("Pipfile.lock", PIPFILE_LOCK, "aaa", "bbb", ""),
        ("Pipfile.lock", PIPFILE_LOCK, "2.7", "2.8", "torch"),
        ("pyproject.toml", PYPROJECT, '"1.0"', '"1.1"', ""),
        ("pyproject.toml", PYPROJECT, "2.7", "2.8", "torch"),
        ("pyproject.toml", PYPROJECT, "==7", "==8", "sphinx"),
        ("pyproject.toml", PYPROJECT, "==6", "==7", "hypothesis"),
        ("pyproject.toml", PYPROJECT, "1.11", "1.12", "scipy"),
        ("pyproject.toml", PYPROJECT, "cu128", "cu130", pins.ANYTHING),
        ("setup.py", SETUP, "0.7", "0.8", "einops"),
        ("setup.py", SETUP, "3.6", "3.7", "3-6 3-7 triton"),
        ("setup.cfg", "[options]\ninstall_requires = a", "= a", "= b", "a b"),
        ("requirements-dev.txt", "-r other.txt\n-e .[dev]\nruff==1 --hash=sha256:a", "==1", "==2", "ruff"),
        ("requirements.txt", "-r other.txt", "other", "absent", f"{pins.ANYTHING} torch"),
        ("requirements.txt", "--index-url https://index.invalid/a", "/a", "/b", pins.ANYTHING),
        ("environment.yml", "dependencies:\n  - pytorch::pytorch=2.1", "2.1", "2.2", "pytorch"),
        (".python-version", "3.11", "11", "12", "python"),
        ("Dockerfile", "FROM image:1", "1", "2", pins.ANYTHING),
    ],
)
def test_the_distributions_whose_pins_differ(tmp_path, name, text, old, new, changed):
    for side, content in (("base", text), ("head", text.replace(old, new))):
        (tmp_path / side).mkdir()
        (tmp_path / side / name).write_text(content)
        (tmp_path / side / "other.txt").write_text("torch==2.7")
    assert pins.changed_distributions(tmp_path / "base" / name, tmp_path / "head" / name) == set(changed.split())


def gate_after(tmp_path, files, edits):
    project = FakeDeviceProject(tmp_path / "project", files)
    project.commit()
    for path, old, new in edits:
        project.edit(path, old, new)
    return project.gate()


def test_a_release_with_newer_tools_runs_nothing(tmp_path):
    edits = [
        ("uv.lock", '"1.0"', '"1.1"'),
        ("uv.lock", "1.5", "1.6"),
        ("pyproject.toml", '"1.0"', '"1.1"'),
        ("pyproject.toml", "hypothesis==6", "hypothesis==7"),
    ]
    finished = gate_after(tmp_path, {"uv.lock": UV, "pyproject.toml": PYPROJECT}, edits)
    assert (finished.code, {result["reason"] for result in finished.run["results"]}) == (0, {"not_affected"})


@pytest.mark.parametrize(
    ("distribution", "code"),
    [
        ("torch", kernel_source()),
        ("sympy", kernel_source()),
        ("python-dateutil", kernel_source(before="import dateutil")),
        ("six", kernel_source(before="import dateutil")),
        ("flash-attn", kernel_source(cost="if x.is_cuda: import flash_attn\n    cost()")),
    ],
    ids=["torch", "what torch requires", "an import", "what that requires", "a lazy import that is not installed"],
)
def test_a_pin_under_a_kernel_counts_even_among_the_tools(tmp_path, distribution, code):
    files = {"requirements-dev.txt": f"{distribution}==1", DOUBLE: code}
    finished = gate_after(tmp_path, files, [("requirements-dev.txt", "==1", "==2")])
    assert (finished.code, finished.result("double", "perf")["reason"]) == (3, "pins_changed")
    assert f"requirements-dev.txt changes the pin of {distribution}" in finished.stdout
