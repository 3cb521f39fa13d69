"""Runs a worker under NVIDIA's compute-sanitizer, and reads what it prints."""

import os
import re
import shutil

from msgspec.structs import replace

from ..records.case import Device
from ..records.result import Finding, Result

# Else each tensor would lie inside one large allocation, where a stray access is legal.
VARIABLES = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

_OPTIONS = ("--tool", "memcheck", "--print-limit", "20", "--show-backtrace", "no", "--report-api-errors", "no")
_REPORT = re.compile(r"^========= (Invalid .*|Misaligned .*|Out-of-range .*)\n((?:=========  .*\n?)*)", re.MULTILINE)


def command(device: Device) -> list[str]:
    """What goes before the worker's own command. Empty where it cannot be used."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")
    return [program, *_OPTIONS] if program and device == "cuda" else []


def with_its_finding(result: Result, output: str | None) -> Result:
    """`output` is None if it did not run."""
    if output is None:
        why = "--sanitize had no effect: it needs a GPU, and compute-sanitizer on PATH or in CUDA_HOME"
        finding = Finding("sanitizer", "skipped", why)
    elif report := _REPORT.search(output):
        details = "; ".join(line.strip("= ") for line in [report[1], *report[2].splitlines()])
        finding = Finding("sanitizer", "failed", f"invalid memory access: {details}", kind="invalid memory access")
        result = replace(result, verdict="failed", output=output)
    else:
        finding = Finding("sanitizer", "passed")
    lines = [finding.message, result.message] if finding.verdict == "failed" else [result.message, finding.message]
    return replace(result, message="\n".join(filter(None, lines)), findings=[*result.findings, finding])
