"""For random edits of a random small project, selecting operators never changes the gate's verdict.

Each operator multiplies by a factor that must be 2. The factor reaches it through a random chain of links, each a way
that Python has of passing a value on, in random modules that the operators share. An edit is a random mutation of one
file. `SELECTION_EXAMPLES=300` makes a longer search.
"""

import ast
import itertools
import os
import random
from collections import defaultdict

import pytest
from scenarios import MANIFEST, Scenario, entry

OPERATORS = ("double", "second", "third")
# A module takes values only from those before it. `suites` is a namespace package.
MODULES = ("suites.low", "mine.middle", "mine.parts.high")
EXAMPLES = int(os.environ.get("SELECTION_EXAMPLES", 14))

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
        # The module's position, the name and the use of every link so far.
        self._links = []
        self.files = {"mine/parts/__init__.py": "", "factor.txt": "2"}
        self.files[MANIFEST] = "".join(entry(op, perf="") for op in OPERATORS)
        for op in OPERATORS:
            factor = self._value_in(f"mine.{op}", len(MODULES))
            self._statements[f"mine.{op}"].append(rng.choice(KERNELS).format(op=op, factor=factor))
        for module, statements in self._statements.items():
            self.files[f"{module.replace('.', '/')}.py"] = "\n".join(statements) + "\n"

    def _value_in(self, module, position):
        """Give an expression that is 2 in a module, with a new or an old link in it or in an earlier one."""
        rng = self._rng
        if position < len(MODULES) and rng.random() < 0.5:
            return rng.choice(["2", "2", "2", "1 + 1", "int(open('factor.txt').read())"])
        reusable = [link for link in self._links if link[0] <= position]
        if reusable and rng.random() < 0.3:
            home, name, use = rng.choice(reusable)
        else:
            home, name = rng.randrange(min(position + 1, len(MODULES))), f"link{next(self._numbers)}"
            definition, use = rng.choice(LINKS)
            value = self._value_in(MODULES[home], home)
            self._statements[MODULES[home]].append(definition.format(name=name, value=value))
            self._links.append((home, name, use))
        if home == position:
            return use.format(name)
        statement, access = (text.format(module=MODULES[home], name=name) for text in rng.choice(ACCESSES))
        self._statements[module].append(statement)
        return use.format(access)

    def random_change(self):
        """Give the new text of one file, or None to delete it."""
        rng = self._rng
        path = rng.choice([path for path, text in self.files.items() if text and path != MANIFEST])
        if rng.random() < 0.03:
            return {path: None}
        if not path.endswith(".py"):
            return {path: rng.choice(["3", " 2"])}
        tree = ast.parse(self.files[path])
        mutations = [change_a_number] * 3 + [change_a_return] * 3
        mutations += [delete_a_statement, redefine, add_a_function, change_a_header, self._patch_a_link, reformat]
        rng.choice(mutations)(tree, rng)
        return {path: f"# Edited\n{ast.unparse(tree)}\n"}

    def _patch_a_link(self, tree, rng):
        home, name, _ = rng.choice(self._links)
        value = rng.choice(["3", "lambda: 3", "lambda: 2"])
        tree.body += ast.parse(f"import {MODULES[home]} as patched\npatched.{name} = {value}").body


def one_of(tree, rng, kinds):
    nodes = [node for node in ast.walk(tree) if isinstance(node, kinds)]
    return rng.choice(nodes) if nodes else None


def change_a_number(tree, rng):
    numbers = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value in (1, 2, 5, "0")]
    if numbers:
        number = rng.choice(numbers)
        number.value = "1" if number.value == "0" else rng.choice([number.value + 1, float(number.value)])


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
    scenario = Scenario(tmp_path / "project", project.files)
    scenario.commit()
    scenario.change(project.random_change())
    selected, everything = scenario.gate(), scenario.gate("--all")

    def blocked(finished):
        return {result["op"] for result in finished.run["results"] if result["verdict"] not in ("passed", "skipped")}

    assert "fails_at_base" not in {result.get("reason") for result in everything.run["results"]}, "the base is sound"
    assert selected.code == everything.code, scenario.git("diff") + selected.stdout + everything.stdout
    # Otherwise one operator that was selected would hide that another was missed.
    assert blocked(selected) == blocked(everything), scenario.git("diff") + selected.stdout
