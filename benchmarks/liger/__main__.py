"""Installs each release into a temporary folder, and prints what `kernelgate correctness` says of it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..scratch import ROOT

# The operator, the release with the bug, and the one that fixed it.
PAIRS = [
    ("layer_norm", "0.5.3", "0.5.4"),
    ("cross_entropy", "0.4.2", "0.5.0"),
    ("cross_entropy", "0.5.8", "0.5.9"),
    ("group_norm", "0.8.5", "0.8.6"),
    ("fused_loss", "0.6.3", "0.6.4"),
]


def check(op: str, version: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, f"liger-kernel=={version}"]
        subprocess.run(pip, check=True, capture_output=True)
        Path(folder, "liger_kernel/__init__.py").touch()  # without one, an installed release would take its place
        command = [sys.executable, "-m", "kernelgate", "correctness", "--op", op, "--workers", "0", "--out", folder]
        command += ["--manifest", str(Path(__file__).with_name("manifest.toml"))]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": folder}, stdout=subprocess.DEVNULL)
        [result] = json.loads(Path(folder, "run.json").read_text())["results"]
    print(f"\n{op} in {version}: {result['verdict']}\n{result['message']}".rstrip(), flush=True)


if __name__ == "__main__":
    for op, *versions in PAIRS:
        for version in versions:
            check(op, version)
