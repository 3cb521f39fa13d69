"""Runs a worker under NVIDIA's compute-sanitizer, and reads what it prints."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ...records.faults import FaultKind
from ...records.result import Finding, Reason, Result

_OPTIONS = ("--tool", "memcheck", "--print-limit", "20", "--show-backtrace", "no", "--report-api-errors", "no")
_REPORT = re.compile(r"^========= (Invalid .*|Misaligned .*|Out-of-range .*)\n((?:=========  .*\n?)*)", re.MULTILINE)
_OWN_FAILURE = re.compile(r"^========= ((?:Internal Sanitizer )?Error: .*)", re.MULTILINE)


class ComputeSanitizer:
    """The `Sanitizer` of NVIDIA GPUs, which uses compute-sanitizer's memcheck tool."""

    def __init__(self) -> None:
        # With torch's caching, each tensor would lie inside one large allocation, where a stray access is legal.
        self.VARIABLES: Mapping[str, str] = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def command(self) -> list[str]:
        """Return the command that runs a program under memcheck, or [] if the tool is not installed."""
        toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")
        return [program, *_OPTIONS] if program else []

    def add_finding(self, result: Result, output: str) -> Result:
        """Return the result with a "sanitizer" finding added, from the tool's output during the case.

        An invalid access fails the case. A failure of the tool itself makes the verdict an error.
        """
        if report := _REPORT.search(output):
            details = "; ".join(line.strip("= ") for line in [report[1], *report[2].splitlines()])
            finding = Finding("sanitizer", "failed", f"invalid memory access: {details}", kind=FaultKind.INVALID_ACCESS)
            result = replace(result, verdict="failed", output=output)
        elif failure := _OWN_FAILURE.search(output):
            finding = Finding("sanitizer", "error", f"compute-sanitizer could not watch the case: {failure[1]}")
            result = replace(result, verdict="error", reason=Reason.MACHINERY_FAILED, output=output)
        else:
            finding = Finding("sanitizer", "passed")
        message = "\n".join(filter(None, [finding.message, result.message]))
        return replace(result, message=message, findings=[*result.findings, finding])


def is_attached() -> bool:
    """Return whether compute-sanitizer has loaded its instrumentation into this process."""
    return "libsanitizer-collection" in Path("/proc/self/maps").read_text(errors="replace")
