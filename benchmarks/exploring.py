"""What `explore` reports with five seeds. python -m benchmarks.exploring BUDGET [corpus] [FOLDER...]

`corpus` is the sound half of the tests' corpus. A folder is a project, such as `.` or one of the examples.
"""

import importlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .scratch import ROOT

_SEEDS = 5


def sound_corpus(folder: Path) -> list[str]:
    """Write the corpus as a project, and give the flags that select its sound kernels."""
    shutil.copytree(ROOT / "tests/corpus", folder / "corpus")
    sys.path.insert(0, str(folder))
    entries = importlib.import_module("corpus").entries()
    (folder / "suites").mkdir()
    (folder / "suites/manifest.toml").write_text("".join(entry.manifest() for entry in entries))
    return ["-k=-sound"]


def explore(name: str, folder: Path, flags: list[str], out: Path) -> None:
    for seed in range(_SEEDS):
        command = [sys.executable, "-m", "kernelgate", "explore", "--workers=0", f"--seed={seed}", f"--out={out}"]
        subprocess.run([*command, *flags], cwd=folder, stdout=subprocess.DEVNULL)
        run = json.loads((out / "run.json").read_text())
        counts = [int(it[1]) for note in run["notes"] if (it := re.search(r": (\d+) more cases were checked", note))]
        print(f"{name}, seed {seed}: {run['verdict']}, {sum(counts)} more cases of {len(counts)} operators", flush=True)
        for result in run["results"]:
            if result["verdict"] in ("failed", "error"):
                print(f"  {result['verdict']} {result['id']}: {result['message'].splitlines()[0][:300]}", flush=True)
        shutil.rmtree(out)


def main() -> None:
    budget, *names = sys.argv[1:]
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch if name == "corpus" else name)
            flags = sound_corpus(folder) if name == "corpus" else []
            explore(name, folder, [f"--budget={budget}", *flags], Path(scratch, "out"))


if __name__ == "__main__":
    main()
