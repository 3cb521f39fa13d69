"""The role that the gate gives to a changed file."""

import pytest

from kernelgate.gate.files import Role, classify_files


@pytest.mark.parametrize(
    ("name", "before", "after", "role"),
    [
        (
            "pyproject.toml",
            '[project]\ndependencies = ["triton"]',
            '[project]\ndependencies = ["triton==3.7"]',
            Role.PINS,
        ),
        ("pyproject.toml", '[project]\nversion = "1"', '[project]\nversion = "2"', Role.PROSE),
        ("pyproject.toml", "[tool.cmake]\nflags = '-O2'", "[tool.cmake]\nflags = '-O3'", Role.OTHER),
        ("setup.py", "setup(sources=['a.cu'])", "setup(sources=['a.cu', 'b.cu'])", Role.BUILD_INPUT),
        ("setup.cfg", "[flake8]\nignore = A", "[flake8]\nignore = B", Role.OTHER),
        ("requirements/gpu.txt", "triton==3.6", "triton==3.7", Role.PINS),
        ("requirements.txt", "triton==3.6", "\ufeff# Why\r\ntriton==3.6  # so\r\n", Role.PROSE),
        ("uv.lock", "a", "b", Role.PINS),
        ("docs/Gemfile.lock", "a", "b", Role.PROSE),
        ("Cargo.lock", "a", "b", Role.BUILD_INPUT),
        ("LICENSE-MIT", "a", "b", Role.PROSE),
        ("mine/license_plate.py", "", "a = 1", Role.PYTHON),
        ("mine/notice.json", "1", "2", Role.OTHER),
        ("data/picture.png", "a", "b", Role.OTHER),
        ("csrc/a.cuh", "a", "b", Role.NATIVE_SOURCE),
    ],
)
def test_the_role_of_a_changed_file(tmp_path, name, before, after, role):
    for side, text in (("base", before), ("head", after)):
        (tmp_path / side / name).parent.mkdir(parents=True)
        (tmp_path / side / name).write_text(text)
    assert classify_files([name], tmp_path / "head", tmp_path / "base", tmp_path / "head", tmp_path) == {name: role}
