"""Which test files must run after any change, since following their names cannot show what they call."""

import pytest

from kernelgate.harness.indirect_calls import find_indirect_call


def is_indirect(top, body, *, is_reached=True, is_test=True):
    source = f"{top}\n@decorated\ndef function(request, name, model):\n    {body}\n"
    return find_indirect_call(source.encode(), {2} if is_reached else set(), is_test, "mine".__eq__)


INDIRECT = [
    ("import mine", "getattr(mine, name)()"),
    ("import mine", "list(map(getattr, [mine], [name]))"),
    ("import mine", "getattr(globals()[name], 'run')()"),
    ("", "eval(name)"),
    ("", "request.getfixturevalue(name)"),
    ("import importlib.util", "importlib.util.spec_from_file_location(name)"),
    ("from importlib import import_module as load", "load(name)"),
    ("from subprocess import run", "run([name])"),
    ("", "import subprocess as children; children.run([name])"),
    ("from os import system", "system(name)"),
    ("import torch as th", "th.ops.mine.scale()"),
    ("import pytest", "pytest.importorskip('mine.scale').scale()"),
    ("from pytest import importorskip", "importorskip(name)"),
    ("import importlib", "importlib.import_module('mine.scale').scale()"),
    ("import importlib", "importlib.import_module('.scale', __package__).scale()"),
    ("import importlib.util", "importlib.util.find_spec('mine.scale')"),
    ("import torch", "getattr(torch.ops, name)"),
    ("import mine as torch", "getattr(torch, name)"),
]


@pytest.mark.parametrize(("top", "body"), INDIRECT)
def test_reflection_counts_only_in_a_function_that_is_reached(top, body):
    assert is_indirect(top, body)
    assert not is_indirect(top, body, is_reached=False)


@pytest.mark.parametrize("top", ["import mine; scale = vars(mine)['scale']", "from subprocess import *"])
def test_reflection_at_the_top_level_always_counts(top):
    assert is_indirect(top, "pass", is_reached=False)


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import importlib", "model.eval()"),
        ("", "getattr(model, 'bias', None)"),
        ("import pytest", "pytest.importorskip('triton.language')"),
        ("import importlib.util", "importlib.util.find_spec('cutlass')"),
        ("import importlib", "importlib.import_module('triton.language')"),
        ("import torch as th", "getattr(th, name).is_available()"),
        ("import torch.multiprocessing as mp", "mp.spawn(function)"),
        ("", "print('subprocess')  # eval(name)"),
    ],
)
def test_code_that_names_what_it_calls_is_not_indirect(top, body):
    assert not is_indirect(top, body)


def test_in_a_library_only_registered_operators_count():
    assert is_indirect("from torch import ops", "ops.mine.scale()", is_test=False)
    assert not is_indirect("", "getattr(model, name)", is_test=False)
