"""What kernelgate itself costs: --help, the softmax sweep with one peer, and the driver's memory."""

import os
import statistics
import subprocess
import sys
import timeit

from .scratch import ROOT, edit, nox, scratch_copy


def main() -> None:
    def show_help() -> None:
        command = [sys.executable, "-m", "kernelgate", "--help"]
        subprocess.run(command, cwd=ROOT / "src", stdout=subprocess.DEVNULL, check=True)

    print(f"--help: {statistics.median(timeit.repeat(show_help, number=1, repeat=5)):.2f} s")
    with scratch_copy() as copy:
        edit(copy / "suites/manifest.toml", 'torch = "refs.softmax:softmax", ', "")
        perf = nox(copy, "perf", "--op", "softmax", "-k", "rows:2048")
    [began] = [at for at, line in perf.lines if line.startswith("timing:") and "to do" in line]
    ended = min(
        at for at, line in perf.lines if at > began and not line.startswith("timing:")
    )  # the reports are written by then
    results = perf.run["results"]
    with_peer = sum("measurement" in peer for result in results for peer in result["peers"].values())
    print(f"{perf.run['environment']['hardware']}, {os.cpu_count()} cores")
    print(f"timing {len(results)} cases, {with_peer} with a peer: {ended - began:.1f} s of {perf.seconds:.1f} s in all")
    print(f"the driver's peak resident memory: {perf.driver_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
