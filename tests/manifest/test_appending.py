"""Adding cases to a manifest that a person wrote."""

import codecs

import pytest

from kernelgate.backends import device_kinds
from kernelgate.manifest import project as projects
from kernelgate.manifest.appending import append_cases

HEAD = '[ops."a b"]  # é\nkernel = "m:k"\nreference = "m:r"\ninputs = "m:i"\n'


@pytest.mark.parametrize(
    "table", ['[[ops."a b".correctness]]\ngrid.n = 1', "correctness = { grid.n = 1 }", "correctness.grid.n = 1"]
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_cases_are_added_to_a_manifest_however_it_was_written(tmp_path, table, save):
    (manifest := tmp_path / "manifest.toml").write_bytes(before := save(HEAD + table))
    project = projects.load(tmp_path, manifest, device_kinds())
    params = {"n": 2, "odd key": 'a "b"', "shape": [1, 2], "eps": 1e-06, "flag": True}
    append_cases(
        project,
        [type(project.cases[0])("x", "correctness", project.cases[0].operator, params, devices=["cpu"], tf32=True)],
    )
    assert manifest.read_bytes().startswith(before)
    old, new = projects.load(tmp_path, manifest, device_kinds()).cases
    assert (old.params, new.params, new.devices, new.tf32) == ({"n": 1}, params, ["cpu"], True)
