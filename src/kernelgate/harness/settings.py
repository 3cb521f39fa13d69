"""Reads, applies and restores the process-wide settings that a project's code can change.

Those are torch's global flags, the working folder and the environment variables.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from . import torch_internals

# Values by the setting's name. An environment variable's name follows a `$`, and its value is None if it is not set.
Settings = Mapping[str, Any]


class _Setting(NamedTuple):
    """How to read and write one process-wide setting."""

    read: Callable[[], Any]
    # None: it cannot be restored, so a process in which it has changed must end.
    write: Callable[[Any], object] | None = None
    # Whether an operator's own modules may set it on import. Some would switch checks off.
    is_allowed_on_import: bool = True


def _attribute_setting(owner: Any, name: str) -> _Setting:
    """Return a getter and a setter for the attribute `name` of `owner`, as a setting to save and restore."""
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _attention_backend_setting(name: str) -> _Setting:
    """Return a getter and a setter for the flag that enables an attention backend of torch's, such as `flash_sdp`."""
    return _Setting(getattr(torch.backends.cuda, f"{name}_enabled"), getattr(torch.backends.cuda, f"enable_{name}"))


def _autocast_setting(device: str) -> _Setting:
    """Return a getter and a setter for whether autocast is on for a type of device, to save and restore that."""
    read, write = partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)
    return _Setting(read, write, is_allowed_on_import=False)


def _get_determinism() -> tuple[bool, bool]:
    """Return whether torch must use deterministic algorithms, and whether it only warns where it has none."""
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(mode: tuple[bool, bool]) -> None:
    """Set whether torch must use deterministic algorithms, and whether it only warns where it has none."""
    is_enabled, only_warns = mode
    torch.use_deterministic_algorithms(is_enabled, warn_only=only_warns)


def _set_default_device(device: torch.device) -> None:
    """Set torch's default device. For the CPU, remove the default, so that no function mode is left active."""
    torch.set_default_device(None if device == torch.device("cpu") else device)


def _is_flushing_subnormals() -> bool:
    """Return whether the CPU flushes subnormal floats to zero."""
    return sys.float_info.min / 2 == 0


_SETTINGS: dict[str, _Setting] = {
    # First, since frozen flags cannot be written.
    "frozen flags": _Setting(torch.backends.flags_frozen, torch_internals.set_flags_frozen, is_allowed_on_import=False),
    "working folder": _Setting(os.getcwd, os.chdir),
    "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": _Setting(torch.get_default_device, _set_default_device),
    "grad mode": _Setting(torch.is_grad_enabled, torch.set_grad_enabled, is_allowed_on_import=False),
    **{f"autocast on {device}": _autocast_setting(device) for device in ("cpu", "cuda")},
    "anomaly detection": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": _Setting(_get_determinism, _set_determinism),
    "flushing subnormals": _Setting(_is_flushing_subnormals, torch.set_flush_denormal),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    "TF32": _Setting(torch_internals.get_tf32, torch_internals.set_tf32, is_allowed_on_import=False),
    **{
        f"cudnn.{name}": _attribute_setting(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic")
    },
    "mkldnn.enabled": _attribute_setting(torch.backends.mkldnn, "enabled"),
    **{
        name: _attribute_setting(torch.backends.cuda.matmul, f"allow_{name}")
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
    },
    **{name: _attention_backend_setting(name) for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")},
    "inference mode": _Setting(torch.is_inference_mode_enabled),
    "dispatch modes": _Setting(torch_internals.count_dispatch_modes),
}
# These say how a run is carried out, and not what a kernel computes.
_SETTINGS_OF_THE_RUN = ("working folder", "determinism", "threads", "anomaly detection")


def current() -> dict[str, Any]:
    """Return the present value of every process-wide setting and environment variable."""
    values = {name: setting.read() for name, setting in _SETTINGS.items()}
    return values | {f"${name}": value for name, value in os.environ.items()}


def changes_since(before: Settings) -> dict[str, Any]:
    """Return the present value of each setting that differs from its value in `before`."""
    now = current()
    return {name: now.get(name) for name in {**now, **before} if now.get(name) != before.get(name)}


def apply(settings: Settings) -> None:
    """Set torch's global flags, the working folder and environment variables from a mapping of names to values.

    A setting that cannot be written is silently passed over, which `restore` detects.
    """
    for name, value in settings.items():
        if name.startswith("$"):
            _set_environment_variable(name.removeprefix("$"), value)
        elif write := _SETTINGS[name].write:
            with suppress(OSError, RuntimeError), warnings.catch_warnings(action="ignore"):
                write(value)


def restore(before: Settings) -> bool:
    """Give every setting its value in `before`, and return whether that worked."""
    changed = changes_since(before)
    if not changed:
        return True
    apply({name: before.get(name) for name in changed})
    return not changes_since(before)


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the process-wide settings at the end of the block."""
    before = current()
    try:
        yield
    finally:
        restore(before)


def allowed_on_import(changes: Settings) -> dict[str, Any]:
    """Return those of the changed process-wide settings, by name, that may stay in force after a module's import.

    Left out are the ones that would weaken kernelgate's checks, such as grad mode, autocast and TF32.
    """
    return {
        name: value for name, value in changes.items() if name not in _SETTINGS or _SETTINGS[name].is_allowed_on_import
    }


def undo_disallowed_on_import(changes: Settings, before: Settings) -> None:
    """Undo an import's changes to those process-wide settings that would weaken checks, such as grad mode or TF32.

    `changes` holds the new values by name, and `before` the values from before the import.
    """
    disallowed = changes.keys() - allowed_on_import(changes).keys()
    apply({name: before[name] for name in disallowed})


def affecting_kernel(changes: Settings) -> dict[str, Any]:
    """Return those of a test's changes of settings that may affect its kernel, such as an environment variable."""
    return {name: value for name, value in changes.items() if _may_affect_kernel(name)}


def allow_tf32(allowed: bool) -> None:
    """Allow or forbid TF32, in both matrix products and convolutions."""
    torch_internals.set_tf32((allowed, allowed))


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Disable cuDNN inside the block, so that torch uses its own convolutions.

    In float64, cuDNN's gradient of a small filter can take a hundred times as long.
    """
    was_enabled = torch_internals.is_cudnn_enabled()
    torch_internals.set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch_internals.set_cudnn_enabled(was_enabled)


def _may_affect_kernel(name: str) -> bool:
    """Return whether the process-wide setting of this name may change what a kernel computes, and is safe to apply.

    Environment variables count, except pytest's. Settings of how a run is carried out, such as the thread count, do
    not, nor do those that cannot be written or would weaken kernelgate's checks, such as grad mode.
    """
    if name.startswith("$"):
        return not name.startswith("$PYTEST_")
    setting = _SETTINGS[name]
    return name not in _SETTINGS_OF_THE_RUN and setting.is_allowed_on_import and setting.write is not None


def _set_environment_variable(name: str, value: str | None) -> None:
    """Set an environment variable, or remove it if `value` is None."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
