"""Which operators the gate runs for a change, on the fake device."""

import pytest
from support.fake_device import DOUBLE, kernel_source, operator_entry
from support.projects import MANIFEST
from support.stories import HARMLESS, HELPERS, OTHER, SHARING, WRONG, Story, check_story

from kernelgate.records.faults import FaultKind

REGISTRY = {
    "mine/__init__.py": "from . import fast",
    "mine/registry.py": "IMPLS = {}\ndef register(name):\n    return lambda f: IMPLS.setdefault(name, f)",
    "mine/fast.py": "from .registry import register\n@register('a')\ndef a(x): return x * 2\n"
    "@register('b')\ndef b(x): return x + x",
    DOUBLE: kernel_source("IMPLS[chr(97)](x)", before="from .registry import IMPLS"),
    "mine/other.py": kernel_source("IMPLS[chr(98)](x)", name="other", before="from .registry import IMPLS"),
    MANIFEST: OTHER[MANIFEST],
}
CUSTOM_OP = """
import torch
@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor: return x * {}
"""
LOADER = """
import importlib
def load(name):
    return importlib.import_module(name)
"""
EXTENDS_PATH = """
import sys
def two():
    sys.path.append('extra')
    import factors
    return factors.two()
"""
ENTRY = """
import functools
from concurrent.futures import ThreadPoolExecutor as Threads
def two(): return {}
R = {{1: two}}
@functools.cache
def cached(): return R[1]()
"""

SELECTION = {
    "a reference that runs out of memory is no reason to run its operator": Story(
        0,
        {DOUBLE: HARMLESS},
        OTHER
        | {
            "mine/hungry.py": "def double(x): raise MemoryError",
            MANIFEST: operator_entry() + operator_entry("other").replace("mine.plain:double", "mine.hungry:double"),
        },
        ran="double",
    ),
    "prose": Story(0, {"README.md": "Words", "docs/a.png": ""}, ran=""),
    "prose, with --all": Story(0, {"README.md": "Words"}, ran="double", flags="--all"),
    "prose that a kernel reads": Story(
        1,
        {"factor.md": "3"},
        {"factor.md": "2", DOUBLE: kernel_source("x * int(open('factor.md').read())")},
        "factor.md is read by it",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a data file": Story(0, {"mine/table.json": "[]"}, OTHER, "mine/table.json is not Python", ran="double other"),
    "a test file": Story(0, {"tests/test_a.py": "import os"}, ran=""),
    "one of two kernels": Story(
        0,
        {DOUBLE: HARMLESS},
        OTHER | {"mine/__init__.py": "import importlib\nfrom . import double, other"},
        ran="double",
    ),
    "one of two helpers in a file": Story(
        1, {"mine/helpers.py": HELPERS.format(3)}, SHARING, ran="double", fault=FaultKind.WRONG_VALUES
    ),
    "one entry of a registry, from which a check may take any": Story(
        1,
        {"mine/fast.py": REGISTRY["mine/fast.py"].replace("x * 2", "x * 3")},
        REGISTRY,
        ran="double other",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a registration that goes": Story(
        1,
        {"mine/fast.py": REGISTRY["mine/fast.py"].replace("@register('a')\n", "")},
        REGISTRY,
        fault=FaultKind.EXCEPTION,
    ),
    "a custom operator": Story(
        1,
        {"mine/ops.py": CUSTOM_OP.format(3)},
        OTHER
        | {
            "mine/ops.py": CUSTOM_OP.format(2),
            "mine/__init__.py": "from . import ops",
            DOUBLE: kernel_source("torch.ops.mine.twice(x)"),
        },
        ran="double",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a constant, passed on": Story(
        1,
        {"mine/a.py": "ONE = 2"},
        OTHER
        | {
            "mine/a.py": "ONE = 1",
            "mine/b.py": "from .a import *\nTWO = 2 * ONE",
            DOUBLE: kernel_source("x * b.TWO", before="from . import b"),
        },
        "mine/a.py",
        ran="double",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a constant, found by importlib": Story(
        1,
        {"mine/a.py": "TWO = 3"},
        {
            "mine/a.py": "TWO = 2",
            DOUBLE: kernel_source("x * importlib.import_module('mine.' + 'a').TWO", before="import importlib"),
        },
        fault=FaultKind.WRONG_VALUES,
    ),
    "a function that runs on import": Story(
        1,
        {"mine/a.py": "def two(): return 3"},
        {
            "mine/a.py": "def two(): return 2",
            DOUBLE: kernel_source("x * TWO", before="from .a import two\nTWO = two()"),
        },
        fault=FaultKind.WRONG_VALUES,
    ),
    "a patch made on import": Story(
        1,
        {"mine/__init__.py": "from . import helpers\nhelpers.twice = lambda x: 3 * x"},
        SHARING,
        fault=FaultKind.WRONG_VALUES,
    ),
    "a branch that only a check takes": Story(
        1,
        {"mine/a.py": "def slow(x): return x * 3"},
        {
            "mine/a.py": "def slow(x): return x * 2",
            DOUBLE: kernel_source(
                cost="if not x.is_contiguous():\n        from .a import slow\n        return slow(x)"
            ),
        },
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a cached helper that two share": Story(
        1,
        {"mine/a.py": "import functools\n@functools.cache\ndef two(): return 3"},
        OTHER
        | {"mine/a.py": "import functools\n@functools.cache\ndef two(): return 2"}
        | {
            f"mine/{op}.py": kernel_source("x * two()", name=op, before="from .a import two")
            for op in ("double", "other")
        },
        ran="double other",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a method of a base class": Story(
        1,
        {"mine/a.py": "class A:\n    def go(self, x): return x * 3"},
        {
            "mine/a.py": "class A:\n    def go(self, x): return x * 2",
            DOUBLE: kernel_source("B().go(x)", before="from .a import A\nclass B(A): pass"),
        },
        fault=FaultKind.WRONG_VALUES,
    ),
    "a method of a class that a call only imports": Story(
        0,
        {"mine/a.py": "def three(): return 1 + 2"},
        {
            "mine/a.py": "def three(): return 3",
            "mine/b.py": "from .a import three\nclass B:\n    def go(self): return three()\ndef two(): return 2",
            DOUBLE: kernel_source("x * pydoc.locate('mine.b').two()", before="import pydoc"),
        },
        ran="",
    ),
    "a kernel that is exported anew": Story(
        1,
        {"mine/__init__.py": "from .bad import double"},
        {
            "mine/__init__.py": "from .double import double",
            "mine/bad.py": WRONG,
            MANIFEST: operator_entry(kernel="mine:double"),
        },
        fault=FaultKind.WRONG_VALUES,
    ),
    "a call whose result is only assigned": Story(
        1,
        {"mine/__init__.py": "from . import a\nDONE = a.put(3)"},
        {
            "mine/__init__.py": "from . import a\nDONE = a.put(2)",
            "mine/a.py": "C = []\nput = C.append",
            DOUBLE: kernel_source("x * C[0]", before="from .a import C"),
        },
        fault=FaultKind.WRONG_VALUES,
    ),
    **{
        f"a registry's entry that runs {how}": Story(
            1,
            {"mine/a.py": ENTRY.format(3)},
            OTHER
            | {"mine/a.py": ENTRY.format(2)}
            | {
                f"mine/{op}.py": kernel_source(f"x * {call}", name=op, before="from .a import *")
                for op in ("double", "other")
            },
            ran="double other",
            fault=FaultKind.WRONG_VALUES,
        )
        for how, call in (
            ("once", "cached()"),
            ("in a thread", "Threads(1).submit(R[1]).result()"),
            ("compiled", "torch.compile(lambda y: y * R[1](), backend='eager')(torch.ones(()))"),
        )
    },
    "a new operator leaves the others alone": Story(0, OTHER, ran="other"),
    "comments and layout": Story(0, {DOUBLE: "# Why\n" + kernel_source("(x+x)")}, ran=""),
    "a constant that is read by a computed name": Story(
        1,
        {"mine/a.py": "ON_cpu = 3"},
        OTHER
        | {
            "mine/a.py": "ON_cpu = 2",
            DOUBLE: kernel_source("x * getattr(a, f'ON_{x.device}')", before="from . import a"),
        },
        "mine/a.py changes more than the bodies of functions, and it imports that file",
        ran="double",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a constant in a namespace package, imported by a branch that only a check takes": Story(
        1,
        {"suites/a.py": "TWO = 3"},
        {
            "suites/a.py": "TWO = 2",
            DOUBLE: kernel_source(
                cost="if not x.is_contiguous():\n        from suites import a\n        return x * a.TWO"
            ),
        },
        "suites/a.py changes more than",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a function that only a check imports by name": Story(
        1,
        {"mine/a.py": "def two(): return 3"},
        OTHER
        | {
            "mine/a.py": "def two(): return 2",
            DOUBLE: kernel_source(
                "x + x if x.is_contiguous() else x * importlib.import_module('mine.' + 'a').two()",
                before="import importlib",
            ),
        },
        "may import and call any file",
        ran="double",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a function that only a check imports, with import_module under another name": Story(
        1,
        {"mine/a.py": "def two(): return 3"},
        OTHER
        | {
            "mine/a.py": "def two(): return 2",
            DOUBLE: kernel_source(
                "x + x if x.is_contiguous() else x * load('mine.a').two()",
                before="from importlib import import_module as load",
            ),
        },
        ran="double",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a function that only a check imports, from a folder that it adds to the search path": Story(
        1,
        {"extra/factors.py": "def two(): return 3"},
        OTHER
        | {
            "extra/factors.py": "def two(): return 2",
            DOUBLE: kernel_source("x + x if x.is_contiguous() else x * two()", before=EXTENDS_PATH),
        },
        ran="double",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a helper that imports someone else's package for its caller reaches nothing": Story(
        0,
        {DOUBLE: HARMLESS},
        OTHER
        | {"mine/other.py": kernel_source("x * 2 if x.numel() else load('math').pi", name="other", before=LOADER)},
        ran="double",
    ),
    "that helper's own code": Story(
        0,
        {"mine/loader.py": LOADER.replace("(name)\n", "(name) or None\n")},
        OTHER
        | {
            "mine/loader.py": LOADER,
            DOUBLE: kernel_source("x * 2 if x.numel() else load('math').pi", before="from .loader import load"),
        },
        ran="double",
    ),
    "a function that only a check imports through that helper": Story(
        1,
        {"mine/a.py": "def two(): return 3"},
        OTHER
        | {
            "mine/a.py": "def two(): return 2",
            DOUBLE: kernel_source("x + x if x.is_contiguous() else x * load('mine.a').two()", before=LOADER),
        },
        ran="double",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a patch in a file that another operator's call imports by name": Story(
        1,
        {"mine/b.py": "from . import a\na.TWO = 3"},
        OTHER
        | {
            "mine/a.py": "TWO = 2",
            "mine/b.py": "",
            DOUBLE: kernel_source(cost="cost(); importlib.import_module('mine.b')", before="import importlib"),
            "mine/other.py": kernel_source("x * a.TWO", name="other", before="from . import a"),
        },
        "may alter any module",
        ran="double other",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a constant that two find by importlib": Story(
        1,
        {"mine/a.py": "TWO = 3"},
        OTHER
        | {"mine/a.py": "TWO = 2"}
        | {
            f"mine/{op}.py": kernel_source("x * import_module('mine.a').TWO", name=op, before="from importlib import *")
            for op in ("double", "other")
        },
        ran="double other",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a constant that another operator's import overwrites": Story(
        1,
        {"mine/other.py": kernel_source(name="other", before="from . import a\na.TWO = 3")},
        OTHER | {"mine/a.py": "TWO = 2", DOUBLE: kernel_source("x * a.TWO", before="from . import a")},
        "may alter mine/a.py, which it imports",
        ran="double other",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a function that a check finds by a computed name": Story(
        1,
        {"mine/a.py": "def on_True(x): return x * 2\ndef on_False(x): return x * 3"},
        {
            "mine/a.py": "def on_True(x): return x * 2\ndef on_False(x): return x * 2",
            DOUBLE: kernel_source("getattr(a, f'on_{x.is_contiguous()}')(x)", before="from . import a"),
        },
        "mine/a.py changes code that it uses",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a custom operator that only a check calls": Story(
        1,
        {"mine/custom.py": CUSTOM_OP.format(3).replace("def twice", "def body")},
        {
            "mine/custom.py": CUSTOM_OP.format(2).replace("def twice", "def body"),
            DOUBLE: kernel_source(
                "x + x if x.is_contiguous() else torch.ops.mine.twice(x)", before="from . import custom"
            ),
        },
        "mine/custom.py changes code that it uses",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "a function that only a subprocess runs": Story(
        1,
        {"mine/a.py": "def two(): return 3"},
        {
            "mine/a.py": "def two(): return 2",
            "tool.py": "from mine.a import two\nprint(two())",
            DOUBLE: kernel_source(
                "x * TWO",
                before="import subprocess, sys\nfrom . import a\n"
                "TWO = int(subprocess.check_output([sys.executable, '-B', 'tool.py']))",
            ),
        },
        "mine/a.py may generate or serve",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a file that is read as text": Story(
        1,
        {"mine/a.py": "# 3"},
        {
            "mine/a.py": "# 2",
            DOUBLE: kernel_source("x * int(inspect.getsource(a)[2])", before="import inspect\nfrom . import a"),
        },
        "mine/a.py is read by it",
        fault=FaultKind.WRONG_VALUES,
    ),
}


@pytest.mark.parametrize("name", SELECTION)
def test_the_gate_on(tmp_path, name):
    check_story(tmp_path, SELECTION[name])
