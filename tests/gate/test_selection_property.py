"""For random edits of a random small project, selecting operators never changes the gate's verdict.

Each operator multiplies by a factor that must be 2. The factor reaches it through a random chain of links, each a way
that Python has of passing a value on, in modules that operators may share. A change is a random mutation of a few
files. `SELECTION_EXAMPLES=300` makes a longer search.
"""

import ast
import itertools
import os
import random
from collections import defaultdict

import pytest
from support.fake_device import FakeDeviceProject, operator_entry
from support.projects import MANIFEST

OPERATORS = ("double", "second", "third", "fourth", "fifth")
# `suites` is a namespace package.
PACKAGES = ("suites", "mine", "mine.parts")
EXAMPLES = int(os.environ.get("SELECTION_EXAMPLES", 12))

# Each gives statements that hold the value of an expression, and the way to get it from the name that they bind.
LINKS = (
    ("{name} = {value}", "{}"),
    ("{name} = {{'key': {value}}}", "{}['key']"),
    ("{name} = []\n{name}.append({value})", "{}[-1]"),
    ("if __name__ == '__main__':\n    {name} = 5\nelse:\n    {name} = {value}", "{}"),
    ("def {name}():\n    return {value}", "{}()"),
    ("def {name}(value={value}):\n    return value", "{}()"),
    ("def {name}():\n    def inner():\n        return {value}\n    return inner", "{}()()"),
    ("def {name}():\n    '0'\n    return {value}", "({0}() + int({0}.__doc__))"),
    ("def _{name}():\n    return {value}\n{name} = _{name}()", "{}"),
    ("def _{name}():\n    return {value}\n{name} = functools.partial(_{name})", "{}()"),
    ("def _{name}():\n    return {value}\n{name} = {{False: _{name}}}", "{}[1 > 2]()"),
    ("@functools.cache\ndef {name}():\n    return {value}", "{}()"),
    (
        "_{name} = {{}}\ndef {name}():\n    if not _{name}:\n"
        "        _{name}['key'] = {value}\n    return _{name}['key']",
        "{}()",
    ),
    ("def _{name}(function):\n    return lambda: function() * 1\n@_{name}\ndef {name}():\n    return {value}", "{}()"),
    ("{name} = []\n@{name}.append\ndef _{name}():\n    return {value}", "{}[-1]()"),
    ("{name} = lambda: {value}", "{}()"),
    ("class {name}:\n    held = {value}", "{}.held"),
    ("class {name}:\n    @property\n    def held(self):\n        return {value}", "{}().held"),
    (
        "class _{name}:\n    def get(self):\n        return 5\n"
        "class {name}(_{name}):\n    def get(self):\n        return {value}",
        "{}().get()",
    ),
    ("def _{name}():\n    return {value}\n{name} = types.SimpleNamespace(get=_{name})", "{}.get()"),
    ("def {name}():\n    return abs({value})", "{}()"),
)
# Each gives an import statement, and the expression by which another module then gets at a name.
ACCESSES = (
    ("from {module} import {name}", "{name}"),
    ("from {module} import *", "{name}"),
    ("import {module}", "{module}.{name}"),
    ("import {module} as {name}_home", "getattr({name}_home, '{name}x'[:-1])"),
    ("import importlib", "importlib.import_module('{module}x'[:-1]).{name}"),
    ("import importlib\ndef load(name):\n    return importlib.import_module(name)", "load('{module}').{name}"),
    (
        "import importlib\ndef load(name):\n    return importlib.import_module(name)",
        "load('math' and '{module}').{name}",
    ),
    ("def {name}_later():\n    from {module} import {name}\n    return {name}", "{name}_later()"),
)
KERNELS = (
    "def {op}(x):\n    return x * {factor}",
    # Only the check of layouts takes the second branch.
    "def {op}(x):\n    if x.is_contiguous():\n        return x + x\n    return x * {factor}",
)


class RandomProject:
    def __init__(self, rng):
        self._rng, self._numbers = rng, itertools.count()
        self._statements = defaultdict(lambda: ["import functools, types"])
        # The module, the name and the use of every link so far.
        self._links = []
        self.files = {"mine/parts/__init__.py": "", "mine/spare.py": "def spare(): pass", "factor.txt": "2"}
        self.files[MANIFEST] = "".join(operator_entry(op, perf="") for op in OPERATORS)
        for op in OPERATORS:
            factor = self._use_in(f"mine.{op}", self._link())
            self._statements[f"mine.{op}"].append(rng.choice(KERNELS).format(op=op, factor=factor))
        for module, statements in self._statements.items():
            self.files[path_of(module)] = "\n".join(statements) + "\n"

    def _link(self):
        """Give an old link, or make one. It holds 2, either plainly or by way of another link."""
        rng = self._rng
        if self._links and rng.random() < 0.2:
            return rng.choice(self._links)
        source = self._link() if rng.random() < 0.35 else None
        name = f"link{next(self._numbers)}"
        module = source[0] if source and rng.random() < 0.4 else f"{rng.choice(PACKAGES)}.of_{name}"
        if source:
            value = self._use_in(module, source)
        else:
            value = rng.choice(["2", "2", "1 + 1", "2 * int(open('factor.txt').read()) // 2"])
        definition, use = rng.choice(LINKS)
        self._statements[module].append(definition.format(name=name, value=value))
        self._links.append((module, name, use))
        return self._links[-1]

    def _use_in(self, module, link):
        """Give an expression for a link's value in a module, and add the import that it needs."""
        home, name, use = link
        if home == module:
            return use.format(name)
        statement, access = (text.format(module=home, name=name) for text in self._rng.choice(ACCESSES))
        self._statements[module].append(statement)
        return use.format(access)

    def random_change(self):
        """Give the new texts of some files, or None to delete one."""
        rng = self._rng
        modules = sorted({module for module, _, _ in self._links})
        paths = [path_of(module) for module in rng.sample(modules, min(len(modules), rng.randint(1, 3)))]
        # These two run every operator, which would hide what the other edits select.
        if rng.random() < 0.05:
            return rng.choice([{paths[0]: None}, {"factor.txt": "3"}])
        if rng.random() < 0.2:
            paths.append(path_of(f"mine.{rng.choice(OPERATORS)}"))
        mutations = [change_a_number] * 5 + [change_a_return] * 3
        mutations += [delete_a_statement, redefine, add_a_function, change_a_header, self._patch_a_link, reformat]
        changed = {}
        for path in paths:
            tree = ast.parse(self.files[path])
            rng.choice(mutations)(tree, rng)
            changed[path] = f"# Edited\n{ast.unparse(tree)}\n"
        return changed

    def _patch_a_link(self, tree, rng):
        module, name, _ = rng.choice(self._links)
        value = rng.choice(["3", "lambda: 3", "lambda: 2"])
        tree.body += ast.parse(f"import {module} as patched\npatched.{name} = {value}").body


def path_of(module):
    return module.replace(".", "/") + ".py"


def one_of(tree, rng, kinds):
    nodes = [node for node in ast.walk(tree) if isinstance(node, kinds)]
    return rng.choice(nodes) if nodes else None


def change_a_number(tree, rng):
    numbers = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value in (1, 2, 5, "0")]
    if numbers:
        number = rng.choice(numbers)
        number.value = "1" if number.value == "0" else rng.choice([3, 3, float(number.value)])


def change_a_return(tree, rng):
    statement = one_of(tree, rng, ast.Return)
    if statement:
        statement.value = ast.BinOp(statement.value, ast.Mult(), ast.Constant(rng.choice([1, 3, 3])))


def delete_a_statement(tree, rng):
    body = one_of(tree, rng, (ast.Module, ast.ClassDef)).body
    body[rng.randrange(len(body))] = ast.Pass()


def redefine(tree, rng):
    """Shadow a function, a method or a builtin."""
    body = one_of(tree, rng, (ast.Module, ast.ClassDef)).body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    body += ast.parse(f"def {rng.choice([*names, 'abs', 'int'])}(*arguments): return {rng.choice([2, 3])}").body


def add_a_function(tree, rng):
    tree.body.insert(rng.randrange(len(tree.body)), ast.parse("def unused(): return 3").body[0])


def change_a_header(tree, rng):
    function = one_of(tree, rng, ast.FunctionDef)
    if function and function.decorator_list:
        function.decorator_list.pop()
    elif function:
        function.args.kwarg = ast.arg("options")


def reformat(tree, rng):
    """Leave the tree as it is: writing it out changes its layout."""


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_gate_gives_the_verdict_of_one_that_runs_everything(tmp_path, seed):
    project = RandomProject(random.Random(seed))
    scenario = FakeDeviceProject(tmp_path / "project", project.files)
    scenario.commit()
    if seed % 2:  # the gate under test then starts from the footprints that this one keeps
        scenario.edit("mine/spare.py", "pass", "return")
        scenario.gate().assert_outcome(0)
        scenario.commit()
    scenario.change(project.random_change())
    selected, everything = scenario.gate(), scenario.gate("--all")

    def blocked(finished):
        return {result["op"] for result in finished.run["results"] if result["verdict"] not in ("passed", "skipped")}

    assert "fails_at_base" not in {result.get("reason") for result in everything.run["results"]}, "the base is sound"
    assert selected.code == everything.code, scenario.git("diff") + selected.stdout + everything.stdout
    # Otherwise one operator that was selected would hide that another was missed.
    assert blocked(selected) == blocked(everything), scenario.git("diff") + selected.stdout
