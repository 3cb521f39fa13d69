"""How the pages scale, and how well steps are found, on a seeded history of 1,000 runs of 1,000 cases."""

import json
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from kernelgate.report import html

from . import seeded_history

OFFLINE = [
    *(f"--disable-{each}" for each in ("background-networking", "component-update", "sync", "quic")),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def seconds_until(page_file: Path, selector: str) -> float:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        started = time.monotonic()
        page.goto(page_file.as_uri())
        page.wait_for_selector(selector)
        return time.monotonic() - started


def steps_found(index: Path) -> set[tuple[str, int]]:
    data = json.loads(re.findall(r"const SITE = (.*);</script>", index.read_text())[0])
    return {(case["id"], it["between"][1]) for case in data["cases"] for it in case["events"] if it["kind"] == "step"}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        store, index = Path(scratch, "history"), Path(scratch, "dashboard/index.html")
        planted = set(seeded_history.write(store, runs=1000, cases=1000).items())
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "kernelgate", "dashboard", "--store", store], check=True)
        megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
        print(f"built in {time.monotonic() - started:.0f} s and {megabytes:.0f} MB")
        found = steps_found(index)
        print(
            f"{len(found & planted)} of {len(planted)} steps found at their commit, and {len(found - planted)} others"
        )
        print(f"the overview is usable after {seconds_until(index, '#cases tbody tr'):.2f} s")

        results = [seeded_history.timed(f"op{n // 10}", 128 << n % 10, 3.0 + n % 10) for n in range(2500)]
        results += [
            seeded_history.checked(f"op{n // 100}", n % 100, "passed" if n % 50 else "failed") for n in range(2500)
        ]
        report = Path(scratch, "report.html")
        report.write_text(html.render(seeded_history.run(0, results)))
        print(f"a report of 5,000 cases opens in {seconds_until(report, '#problems'):.2f} s")


if __name__ == "__main__":
    main()
