"""A config that one revision's autotuner chose must be the one that the other's launches, whoever wrote the tuner."""

import json
import subprocess
import sys

import pytest
from support.commands import environment

PROGRAM = """
import json, torch, triton, triton.language as tl
from collections import UserDict
from triton.runtime.autotuner import Autotuner
from kernelgate.backends.triton import interpreter
from kernelgate.backends.triton.autotuning import forcing_config
from kernelgate.backends.triton.pinning import pinning

interpreter.install()

@triton.jit
def kernel(out, n, maxnreg: tl.constexpr, num_ctas: tl.constexpr):
    tl.store(out, maxnreg + num_ctas)

class Own(Autotuner):
    def run(self, *args, **kwargs):
        self.best_config = self.configs[self.favourite % len(self.configs)]
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())

class Caching(Own):
    def run(self, out, n, **kwargs):
        if self.cache.get(n) is None:
            self.cache[n] = self.configs[self.favourite % len(self.configs)]
        return self.fn.run(out, n, **kwargs, **self.cache[n].all_kwargs())

class OnDisk(Caching):
    def __init__(self, *args):
        super().__init__(*args)
        self.cache = UserDict()

class Standard(Autotuner):
    def _bench(self, *args, config, **kwargs):
        return [config is not self.configs[self.favourite]]

def tuner_of(kind, favourite):
    configs = [triton.Config({}, maxnreg=most, num_ctas=ctas) for most, ctas in ((64, 1), (128, 1), (128, 2))]
    tuner = kind(kernel, kernel.arg_names, configs, ["n"], None, None)
    tuner.favourite = favourite
    return tuner

def launched(tuner, n=1):
    tuner[(1,)](out := torch.zeros(1), n)
    return int(out)

found = {}
for kind in (Standard, Own, Caching, OnDisk):
    with pinning({}) as pins:
        launched(tuner_of(kind, 2))
    with pinning(pins) as kept:
        launched(head := tuner_of(kind, 0))
    found[kind.__name__] = seen = {"kept": kept == pins, "later": launched(head), "other size": launched(head, 2)}
    for index in range(3):
        with forcing_config(index):
            seen.setdefault("forced", []).append(launched(head))
    seen["afterwards"] = launched(head)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    (program := tmp_path_factory.mktemp("pinning") / "program.py").write_text(PROGRAM)
    return json.loads(subprocess.check_output([sys.executable, program], env=environment(TRITON_INTERPRET="1")))


@pytest.mark.parametrize("kind", ["Standard", "Own", "Caching", "OnDisk"])
def test_configs_that_differ_only_in_launch_options_are_pinned_and_forced(found, kind):
    assert found[kind] == {"kept": True, "later": 130, "other size": 65, "forced": [65, 129, 130], "afterwards": 130}
