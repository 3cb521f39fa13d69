"""Count how often each check skips itself and why, and print every alarm.

python -m benchmarks.skipped_checks SEED [corpus] [FOLDER...] [RUN.json...]

`corpus` is the sound half of the tests' corpus. A folder is a project, such as one of the examples. A run's file is
counted as it is.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from .exploring import sound_corpus

Results = list[dict[str, Any]]


def run_correctness(folder: Path, flags: list[str]) -> Results:
    """Run `kernelgate correctness` in a project, and return its results."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "kernelgate", "correctness", "--workers=0", "--target=none", f"--out={out}"]
        finished = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
        report = Path(out, "run.json")
        if not report.exists():
            raise SystemExit(f"kernelgate wrote no report, and ended with {finished.returncode}:\n{finished.stderr}")
        return json.loads(report.read_text())["results"]


def print_alarms(name: str, results: Results) -> None:
    verdicts = Counter(result["verdict"] for result in results)
    print(f"{name}: {dict(verdicts)}", flush=True)
    for result in results:
        if result["verdict"] in ("failed", "error"):
            print(f"  {result['verdict']} {result['id']}: {result['message'].splitlines()[0][:300]}", flush=True)


def print_skips(results: Results) -> None:
    cases: Counter[str] = Counter()
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        findings = result.get("findings", [])
        cases.update({finding["check"] for finding in findings})
        for finding in findings:
            if finding["verdict"] == "skipped":
                reasons[finding["check"]][finding["message"].splitlines()[0][:120]] += 1
    for check, count in sorted(cases.items()):
        print(f"{check}: skipped in {reasons[check].total()} of {count} cases")
        for reason, skips in reasons[check].most_common():
            print(f"  {skips:4}  {reason}")


def collect_results(name: str, seed: str) -> Results:
    if name.endswith(".json"):
        return json.loads(Path(name).read_text())["results"]
    if name != "corpus":
        return run_correctness(Path(name), [f"--seed={seed}"])
    with tempfile.TemporaryDirectory() as scratch:
        return run_correctness(Path(scratch), [f"--seed={seed}", *sound_corpus(Path(scratch))])


def main() -> None:
    seed, *names = sys.argv[1:]
    every_result: Results = []
    for name in names:
        results = collect_results(name, seed)
        print_alarms(name, results)
        every_result += results
    print_skips(every_result)


if __name__ == "__main__":
    main()
