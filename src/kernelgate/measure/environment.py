"""Describes the hardware and software of this process."""

import hashlib
import platform
import re
import sys
from pathlib import Path

import torch

from ..records.run import Environment
from . import device_time

_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


def describe(device: torch.device, can_trace: bool) -> Environment:
    """compute-sanitizer stops working in a process that starts a trace."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if triton := sys.modules.get("triton"):
        versions["triton"] = triton.__version__
    if device.type == "cpu":
        return Environment("cpu", "cpu", "host-clock", versions=versions)
    versions["cuda"] = str(torch.version.cuda)
    if _DRIVER_VERSION.is_file() and (driver := re.search(r"\d{3}\.[\d.]+", _DRIVER_VERSION.read_text())):
        versions["driver"] = driver[0]
    gpu = torch.cuda.get_device_properties(device)
    # Baselines are published, and need only tell cards apart.
    card = hashlib.sha256(str(gpu.uuid).encode()).hexdigest()[:8]
    return Environment("cuda", gpu.name, device_time.method() if can_trace else "none", card, versions)
