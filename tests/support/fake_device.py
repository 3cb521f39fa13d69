"""A small project on the fake device, where a whole command takes a fraction of a second.

The device itself is in devices/fake. Its kernels run on the host, and call `cost` to say how long they took.
"""

from support import forked
from support.commands import Finished, environment
from support.projects import MANIFEST, Project

DOUBLE = "mine/double.py"
COST_IMPORT = "from kernelgate.backends.fake.backend import cost, meter\n"
REFERENCE_SOURCE = """
import torch
def double(x): return x * 2
def inputs(n, device): return {"x": torch.randn(n, device=device)}
"""


def kernel_source(body="x + x", *, name="double", cost="cost()", before=""):
    """Return a module whose function `name` runs the statement `cost` and returns `body`. `before` precedes it."""
    return f"{COST_IMPORT}import torch\n{before}\ndef {name}(x):\n    {cost}\n    return {body}\n"


def operator_entry(op="double", more="", *, kernel=None, correctness="grid.n = 100", perf="grid.n = 1000"):
    """Return the manifest entry of an operator that must double its input. A table given as None is left out."""
    lines = [f"[ops.{op}]", f'kernel = "{kernel or f"mine.{op}:{op}"}"', 'reference = "mine.plain:double"']
    lines += ['inputs = "mine.plain:inputs"', more]
    for kind, table in (("correctness", correctness), ("perf", perf)):
        if table:
            lines.append(f"[[ops.{op}.{kind}]]\n{table}")
    return "\n".join(lines) + "\n"


def accept_entry(what, op="double", reason="Meant"):
    """Return an `[[accept]]` table for an operator, in which the TOML lines `what` say what is accepted."""
    return f'[[accept]]\nop = "{op}"\nreason = "{reason}"\n{what}\n'


STARTING_FILES = {
    "mine/__init__.py": "",
    "mine/plain.py": REFERENCE_SOURCE,
    DOUBLE: kernel_source(),
    MANIFEST: operator_entry(),
}


class FakeDeviceProject(Project):
    """A project with the operator `double` and any further `files`, which runs on the fake device.

    `variables` joins each command's environment. Pass `compiles` if the project needs Triton's real compiler.
    """

    def __init__(self, root, files=None, compiles=False):
        super().__init__(root)
        self._compiles = compiles
        self.variables = {"XDG_CACHE_HOME": str(root.with_name("cache"))}
        self.change(STARTING_FILES | (files or {}))

    def kernelgate(self, *arguments, out=None):
        """Run a command on the fake device, without Ray. Its output folder is `out`, or one beside the project."""
        self._runs += 1
        out = out or self.root.with_name(f"out-{self._runs}")
        words = [*arguments, "--workers", "0", "--out", str(out)]
        variables = environment() | self.variables
        return Finished(*forked.run(self.root, words, "fake", variables, 120, self._compiles), out)
