"""Installs the tested versions into .venv, if they are not there yet, and runs nox in it.

python3 ci/bootstrap.py              the main job: correctness, then perf
python3 ci/bootstrap.py -s tests     any arguments go to nox
"""

import hashlib
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / "bin" / "python"
REQUIREMENTS = ROOT / "ci" / "requirements.txt"
RARELY_IMPORTED = r"site-packages/(.*/tests|torch/testing|ray/(rllib|data|serve|tune|train|llm)|moto|pip|mypyc)/"


def install() -> None:
    stamp = ENVIRONMENT / "installed-from"
    sources = bytes(ROOT) + REQUIREMENTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    wanted = hashlib.sha256(sources).hexdigest()
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}; this takes a few minutes, once.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
    if subprocess.run([*pip, "--requirement", str(REQUIREMENTS), "--editable", str(ROOT)]).returncode:
        sys.exit("The installation failed; pip says why above. Run this again to retry.")
    # pip would compile every file, on one core. Its status is ignored, as some packages hold files that are not Python.
    subprocess.run([PYTHON, "-Wignore", "-m", "compileall", "-qq", "-j0", "-x", RARELY_IMPORTED, ENVIRONMENT / "lib"])
    stamp.write_text(wanted)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"kernelgate needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
    install()
    started = time.time()
    status = subprocess.run([str(PYTHON), "-m", "nox", *arguments], cwd=ROOT).returncode
    # nox prints its own summary after the commands' last lines.
    for report in sorted(ROOT.glob(".kernelgate/*/report.html")):
        if not arguments and report.stat().st_mtime >= started:
            print(f"Report: {report}")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
