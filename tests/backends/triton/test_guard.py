"""Triton's internals are reached only through the guard, and the modules around it import one another in one order."""

import ast
import graphlib
import os
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

from kernelgate.backends.triton import guard

FOLDER = Path(guard.__file__).parent


def module_name(path):
    return ".".join([guard.__package__, *path.relative_to(FOLDER).with_suffix("").parts])


TREES = {module_name(path): ast.parse(path.read_text()) for path in FOLDER.rglob("*.py")}


def imports_of(name):
    """The modules that a module imports anywhere, also inside its functions."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            for alias in node.names:
                candidates = (f"{source}.{alias.name}", f"{source}.{alias.name}.__init__", f"{source}.__init__")
                yield next((candidate for candidate in candidates if candidate in TREES), source)


def test_no_module_imports_triton_by_itself():
    importers = [name for name in TREES if any(module.partition(".")[0] == "triton" for module in imports_of(name))]
    assert importers == []


def test_the_guard_lists_each_internal_that_is_fetched():
    listed = [*guard.OPTIONAL_INTERNALS, *(path for feature in guard.Feature for path in feature.internals)]
    calls = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    arguments = [call.args[0] for call in calls if ast.unparse(call.func) == "internal"]
    fetched = {argument.value for argument in arguments if isinstance(argument, ast.Constant)}
    assert "runtime.jit:JITFunction" in fetched
    assert [path for path in fetched if not any(known.startswith(path) for known in listed)] == []


def test_the_imports_have_no_circle():
    graphlib.TopologicalSorter({name: set(imports_of(name)) for name in TREES}).prepare()


def test_the_interpreters_patches_can_be_imported_before_triton_is_told_to_interpret():
    program = "import sys, kernelgate.backends.triton.interpreter; sys.exit('triton' in sys.modules)"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program], env=variables).returncode == 0
