"""What a gate without a GPU says, beside what one with a GPU measures.

python -m benchmarks.without_gpu [duration] [planted], and on a GPU, [registers] [planted-on-gpu]
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .scratch import commit, edit, nox, scratch_copy

_SOFTMAX, _PREFILL, _HSTU = "softmax.py", "prefill/", "hstu/"
_STORE = "tl.store(y_ptr + offsets, weights * (1.0"
_RELOADED = "tl.exp(tl.load(x_ptr + offsets, mask=inside, other=0.0, volatile=True) - tl.max(x, 1, keep_dims=True))"
_FOR_EACH_KEY = "range(0, tl.minimum(first_query + QUERIES, length), KEYS)"
# Each: the operator, a file, and what is replaced by what.
PLANTS = {
    "softmax renames a variable": ("softmax", _SOFTMAX, "weights", "shares"),
    "softmax doubles its smallest tile": ("softmax", _SOFTMAX, "_SMALLEST_TILE = 1024", "_SMALLEST_TILE = 2048"),
    "softmax reads its input twice": ("softmax", _SOFTMAX, _STORE, _STORE.replace("weights", _RELOADED)),
    "softmax copies its input first": ("softmax", _SOFTMAX, "x = x.contiguous()", "x = x.clone()"),
    "softmax runs on one warp": ("softmax", _SOFTMAX, "num_warps=warps", "num_warps=1"),
    "prefill loses its causal skip": ("prefill", _PREFILL + "kernel.py", _FOR_EACH_KEY, "range(0, length, KEYS)"),
    "prefill loses its pipeline": ("prefill", _PREFILL + "launch.py", "(64, 64, 4, 3)", "(64, 64, 4, 1)"),
    "prefill masks every tile": ("prefill", _PREFILL + "kernel.py", "if first_query < first_key + KEYS:", "if True:"),
    "HSTU is capped at 96 registers": ("hstu", _HSTU + "launch.py", "8, 4, 128)", "8, 4, 96)"),
    "HSTU takes an exact root": ("hstu", _HSTU + "silu.py", "tl.rsqrt(", "1.0 / tl.sqrt_rn("),
}
# Each: the function, a grid for the interpreter, and one for a GPU.
_SUBJECTS = {
    "softmax": ("softmax", "rows = 8, cols = [128, 4096]", "rows = 2048, cols = 4096"),
    "prefill": ("context_attention_unpadded", "seq_len = 384, batch = 1, heads = 1", "seq_len = 1024"),
    "hstu": ("hstu_mha", "lengths = [[256]], heads = 1", "max_seq_len = 1024, batch = 64"),
}
_ENTRY = """
[ops.{package}]
kernel = "{package}:{function}"
reference = "refs:{function}"
inputs = "suites.{op}:inputs"
perf = [
    {{ grid = {{ {small}, dtype = "float16" }}, modes = ["forward"], devices = ["cpu"] }},
    {{ grid = {{ {large}, dtype = "float16" }}, modes = ["forward"], devices = ["cuda"] }},
]
"""


def duration(copy: Path) -> None:
    for op, file in (("softmax", _SOFTMAX), ("hstu", _HSTU + "silu.py")):
        sound = (path := copy / "kernels" / file).read_text()
        path.write_text(f"{sound}\n# A change\n")
        session = nox(
            copy, "gate", "--base", "main", "--device", "cpu", TRITON_CACHE_DIR=str(copy / ".kernelgate" / op)
        )
        print(f"a change to {op}: {session.run['verdict']} in {session.seconds:.0f} s", flush=True)
        path.write_text(sound)


def planted(copy: Path, device: str) -> None:
    """Each change is made in a copy of the kernels of its own, so that one gate judges them all."""
    packages, manifest = {title: f"plant_{n}" for n, title in enumerate(PLANTS)}, ""
    for title, (op, *_) in PLANTS.items():
        shutil.copytree(copy / "kernels", copy / packages[title])
        # The plants are in the portable kernels, which a GPU must then run too.
        edit(copy / packages[title] / "_packed/host.py", "is_known = ", "is_known = False and ")
        function, small, large = _SUBJECTS[op]
        manifest += _ENTRY.format(package=packages[title], function=function, op=op, small=small, large=large)
    (copy / "suites/manifest.toml").write_text(manifest)
    commit(copy)
    for title, (_, file, old, new) in PLANTS.items():
        edit(copy / packages[title] / file, old, new)
    results = nox(copy, "gate", "--base", "main", "--device", device).run["results"]
    for title, package in packages.items():
        print(f"{title}:", *(_outcome(result) for result in results if result["op"] == package), sep="\n  ")


def _outcome(result: dict[str, Any]) -> str:
    times = [it for it in result.get("comparisons", []) if it["metric"] == "device_us"]
    changes = [f"{it['after']['typical'] / it['before']['typical'] - 1:+.1%}" for it in times]
    return " ".join([result["verdict"], *changes, result.get("message", "").partition("\n")[0]])


def registers(copy: Path) -> None:
    predicted = nox(copy, "perf", "--device", "cpu", "--no-peers", "--target", "sm_90").run["results"]
    edit(copy / "suites/manifest.toml", 'devices = ["cpu"]', 'devices = ["cpu", "cuda"]')
    same_cases = [word for result in predicted for word in ("--case", result["id"])]
    launched = {it["id"]: it for it in nox(copy, "perf", "--device", "cuda", "--no-peers", *same_cases).run["results"]}
    for result in predicted:
        real = {kernel["name"]: kernel for kernel in launched[result["id"]]["measurement"]["kernels"]}
        for kernel in result["measurement"]["kernels"]:
            both = [(it.get("registers"), it.get("spills")) for it in (kernel, real[kernel["name"]])]
            print(f"{result['id']} {kernel['name']}: {'equal' if both[0] == both[1] else 'OTHER'}", *both)


def main(parts: list[str]) -> None:
    by_name: dict[str, Callable[[Path], None]] = {
        "duration": duration,
        "registers": registers,
        "planted": partial(planted, device="cpu"),
        "planted-on-gpu": partial(planted, device="cuda"),
    }
    for part in parts:
        with scratch_copy() as copy:
            by_name[part](copy)


if __name__ == "__main__":
    main(sys.argv[1:] or ["duration", "planted"])
