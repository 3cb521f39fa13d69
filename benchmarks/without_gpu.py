"""What a gate without a GPU says, beside what one with a GPU measures.

python -m benchmarks.without_gpu [duration] [planted], and on a GPU, [registers] [planted-on-gpu]
"""

import sys
from pathlib import Path

from .scratch import edit, nox, scratch_copy

_ONLY_PERF = ("-k", "forward or backward or full")
_SOFTMAX, _PREFILL, _HSTU = "kernels/softmax.py", "kernels/prefill/", "kernels/hstu/"
_STORE = "tl.store(y_ptr + offsets, weights * (1.0"
_RELOADED = "tl.exp(tl.load(x_ptr + offsets, mask=inside, other=0.0, volatile=True) - tl.max(x, 1, keep_dims=True))"
_FOR_EACH_KEY = "range(0, tl.minimum(first_query + QUERIES, length), KEYS)"
_SIGMOID = "1.0 / (1.0 + tl.exp2(scores * _MINUS_LOG2_E))"
# Each: the operator, a file, and what is replaced by what.
PLANTS = {
    "softmax renames a variable": ("softmax", _SOFTMAX, "weights", "shares"),
    "softmax doubles its smallest tile": ("softmax", _SOFTMAX, "_SMALLEST_TILE = 1024", "_SMALLEST_TILE = 2048"),
    "softmax reads its input twice": ("softmax", _SOFTMAX, _STORE, _STORE.replace("weights", _RELOADED)),
    "softmax copies its input first": ("softmax", _SOFTMAX, "FORWARD, x.contiguous())", "FORWARD, x.clone())"),
    "softmax runs on one warp": ("softmax", _SOFTMAX, "num_warps=warps", "num_warps=1"),
    "prefill loses its causal skip": ("prefill", _PREFILL + "kernel.py", _FOR_EACH_KEY, "range(0, length, KEYS)"),
    "prefill loses its pipeline": ("prefill", _PREFILL + "attention.py", ", 8, 3)", ", 8, 1)"),
    "prefill masks every tile": ("prefill", _PREFILL + "kernel.py", "if first_query < first_key + KEYS:", "if True:"),
    "HSTU is capped at 96 registers": ("hstu", _HSTU + "launch.py", "8, 4, 128)", "8, 4, 96)"),
    "HSTU divides exactly": ("hstu", _HSTU + "silu.py", _SIGMOID, "tl.div_rn(1.0, 1.0 + tl.exp(-scores))"),
}


def duration(copy: Path) -> None:
    for op, file in (("softmax", _SOFTMAX), ("hstu", _HSTU + "silu.py")):
        sound = (copy / file).read_text()
        (copy / file).write_text(f"{sound}\n# A change\n")
        session = nox(
            copy, "gate", "--base", "main", "--device", "cpu", TRITON_CACHE_DIR=str(copy / ".kernelgate" / op)
        )
        print(f"a change to {op}: {session.run['verdict']} in {session.seconds:.0f} s", flush=True)
        (copy / file).write_text(sound)


def planted(copy: Path, device: str) -> None:
    for title, (op, file, old, new) in PLANTS.items():
        sound = (copy / file).read_text()
        edit(copy / file, old, new)
        run = nox(copy, "gate", "--base", "main", "--op", op, "--device", device, *_ONLY_PERF).run
        blamed = [it["message"].partition("\n")[0] for it in run["results"] if it["verdict"] in ("regressed", "failed")]
        print(f"{title}: {run['verdict']}", *blamed[-1:], sep="; ", flush=True)
        (copy / file).write_text(sound)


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
    with scratch_copy() as copy:
        if "duration" in parts:
            duration(copy)
        if "registers" in parts:
            registers(copy)
        for part, device in (("planted", "cpu"), ("planted-on-gpu", "cuda")):
            if part in parts:
                planted(copy, device)


if __name__ == "__main__":
    main(sys.argv[1:] or ["duration", "planted"])
