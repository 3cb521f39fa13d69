"""The process-wide settings that a project's code can change, and a way to put them back."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

# An environment variable's name follows a `$`. None means that it is not set.
Settings = Mapping[str, Any]

# torch 2.9 added a second interface for TF32.
_HAS_PRECISIONS = hasattr(torch._C, "_get_fp32_precision_getter")


class _Switch(NamedTuple):
    read: Callable[[], Any]
    # None: it cannot be put back, so a process in which it has changed must end.
    write: Callable[[Any], object] | None = None
    # Whether an operator's own modules may set it on import. Some would switch checks off.
    may_be_kept: bool = True


def _flag(owner: Any, name: str) -> _Switch:
    return _Switch(partial(getattr, owner, name), partial(setattr, owner, name))


def _enabled(name: str) -> _Switch:
    return _Switch(getattr(torch.backends.cuda, f"{name}_enabled"), getattr(torch.backends.cuda, f"enable_{name}"))


def _autocast(device: str) -> _Switch:
    return _Switch(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device), False)


def _freeze_flags(frozen: bool) -> None:
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen


def _set_determinism(mode: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])


def _default_device() -> torch.device:
    state = vars(torch._GLOBAL_DEVICE_CONTEXT)
    if state.get("device_context") is None:  # torch 2.7's getter raises on the None that its setter leaves
        state.pop("device_context", None)
    return torch.get_default_device()


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device == torch.device("cpu") else device)


def _tf32() -> tuple[bool, bool]:
    if not _HAS_PRECISIONS:
        return torch._C._get_cublas_allow_tf32(), torch._C._get_cudnn_allow_tf32()
    convolutions = torch._C._get_fp32_precision_getter("cuda", "conv")
    return torch.backends.cuda.matmul.fp32_precision == "tf32", convolutions == "tf32"


def _set_tf32(allowed: tuple[bool, bool]) -> None:
    """Set both of torch's interfaces, since its getters raise once the two disagree."""
    for backend in ("generic", "cuda", "mkldnn") * _HAS_PRECISIONS:
        torch._C._set_fp32_precision_setter(backend, "all", "none")
    torch.set_float32_matmul_precision("high" if allowed[0] else "highest")
    torch._C._set_cudnn_allow_tf32(allowed[1])


_SWITCHES: dict[str, _Switch] = {
    # First, since frozen flags cannot be written.
    "frozen flags": _Switch(torch.backends.flags_frozen, _freeze_flags, may_be_kept=False),
    "working folder": _Switch(os.getcwd, os.chdir),
    "default dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype),
    "default device": _Switch(_default_device, _set_default_device),
    "grad mode": _Switch(torch.is_grad_enabled, torch.set_grad_enabled, may_be_kept=False),
    **{f"autocast on {device}": _autocast(device) for device in ("cpu", "cuda")},
    "anomaly detection": _Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": _Switch(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        _set_determinism,
    ),
    "flushing subnormals": _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "threads": _Switch(torch.get_num_threads, torch.set_num_threads),
    "TF32": _Switch(_tf32, _set_tf32, may_be_kept=False),
    **{f"cudnn.{name}": _flag(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
    "mkldnn.enabled": _flag(torch.backends.mkldnn, "enabled"),
    **{
        name: _flag(torch.backends.cuda.matmul, f"allow_{name}")
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
    },
    **{name: _enabled(name) for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")},
    "inference mode": _Switch(torch.is_inference_mode_enabled),
    "dispatch modes": _Switch(torch._C._len_torch_dispatch_stack),
}


def current() -> dict[str, Any]:
    return {name: switch.read() for name, switch in _SWITCHES.items()} | {f"${k}": v for k, v in os.environ.items()}


def changes_since(before: Settings) -> dict[str, Any]:
    now = current()
    return {name: now.get(name) for name in {**now, **before} if now.get(name) != before.get(name)}


def apply(settings: Settings) -> None:
    for name, value in settings.items():
        if not name.startswith("$"):
            with suppress(OSError, RuntimeError), warnings.catch_warnings(action="ignore"):  # `restore` notices
                (_SWITCHES[name].write or bool)(value)
        elif value is None:
            os.environ.pop(name[1:], None)
        else:
            os.environ[name[1:]] = value


def restore(before: Settings) -> bool:
    """Put back all that has changed, and say whether that worked."""
    if changed := changes_since(before):
        apply({name: before.get(name) for name in changed})
    return not (changed and changes_since(before))


def settle_after_import(before: Settings) -> dict[str, Any]:
    """Undo what an import may not change, and return all that it did change."""
    changed = changes_since(before)
    apply({name: before[name] for name in changed.keys() - allowed_on_import(changed).keys()})
    return changed


def allowed_on_import(changes: Settings) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if name not in _SWITCHES or _SWITCHES[name].may_be_kept}


def worth_keeping(changes: Settings) -> dict[str, Any]:
    """Keep of a test's changes those that may choose what its kernel does, such as an environment variable."""
    of_the_run = ("working folder", "determinism", "threads", "anomaly detection")
    return {
        name: value
        for name, value in changes.items()
        if not name.startswith("$PYTEST_")
        and (name.startswith("$") or (name not in of_the_run and _SWITCHES[name].may_be_kept and _SWITCHES[name].write))
    }


@contextmanager
def preserved() -> Iterator[None]:
    before = current()
    try:
        yield
    finally:
        restore(before)


def allow_tf32(allowed: bool) -> None:
    _set_tf32((allowed, allowed))


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Use torch's own convolutions. In float64, cuDNN's gradient of a small filter can take a hundred times as long."""
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)
