"""Throwaway projects, in which tests run the real command."""

import shutil
import subprocess
import textwrap
from abc import ABC, abstractmethod
from itertools import pairwise

from support import forked
from support.commands import COMMAND, HAS_A_GPU, Finished, environment
from support.paths import SAMPLES

MANIFEST = "suites/manifest.toml"


class Project(ABC):
    """A project's folder, which a test edits, commits and runs commands in."""

    def __init__(self, root):
        self.root = root
        self._runs = 0

    @abstractmethod
    def kernelgate(self, *arguments):
        """Run a command that runs cases, with a device and a fresh output folder, and return it as `Finished`."""

    def gate(self, *arguments):
        """Gate the working tree against the branch `main`."""
        return self.kernelgate("gate", "--base", "main", *arguments)

    def run_verbatim(self, *arguments, prefix=(), **variables):
        """Run a command with no option added, and return the completed process."""
        command = [*prefix, *COMMAND, *map(str, arguments)]
        return subprocess.run(command, cwd=self.root, env=environment(**variables), capture_output=True, text=True)

    def write(self, path, text):
        """Write a file, with the text's common indentation removed."""
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(textwrap.dedent(text))

    def edit(self, path, old, new):
        """Replace every occurrence of `old` in a file, and fail if there is none."""
        text = (self.root / path).read_text()
        assert old in text
        (self.root / path).write_text(text.replace(old, new))

    def change(self, files):
        """Write files that are given as {path: text}. A text of None deletes the file."""
        for path, text in files.items():
            if text is None:
                (self.root / path).unlink(missing_ok=True)
            else:
                self.write(path, text)

    def shell(self, command):
        """Run a shell command in the project's folder, and fail if the command does."""
        subprocess.run(command, shell=True, cwd=self.root, check=True)

    def git(self, *arguments):
        """Run git in the project's folder, and return what it printed."""
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        """Commit every file, in a new repository if neither the project's folder nor its parent is one."""
        if not any((folder / ".git").exists() for folder in (self.root, self.root.parent)):
            self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("commit", "-q", "-m", "Change")


class SampleProject(Project):
    """A project that starts with a copy of tests/samples, and runs its kernels on a real device."""

    def __init__(self, root, manifest=None):
        super().__init__(root)
        shutil.copytree(SAMPLES, root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        if manifest is not None:
            self.write(MANIFEST, manifest)

    def kernelgate(self, *arguments, device="cpu", prefix=(), stdin="", **variables):
        """Run a command on `device`. `prefix` is a program that starts it, and `variables` join its environment."""
        self._runs += 1
        out = self.root / ".kernelgate" / f"out-{self._runs}"
        if ("--workers", "0") in pairwise(arguments) and not (prefix or stdin or variables or HAS_A_GPU):
            return Finished(*forked.run(self.root, [*arguments, "--out", str(out)], device, environment(), 800), out)
        done = subprocess.run(
            [*prefix, *COMMAND, *arguments, "--device", device, "--out", str(out)],
            cwd=self.root,
            env=environment(**variables),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=800,
        )
        return Finished(done.returncode, done.stdout, done.stderr, out)


def sample_entry(name, kernel, *, reference="double", inputs="inputs", module="doubling", more="", **tables):
    """Return a manifest entry for functions of one sample module, with a correctness and a perf table by default."""
    tables = tables or {"correctness": "grid = { n = 100 }", "perf": 'grid = { n = 65536 }\nmodes = ["forward"]'}
    paths = {"kernel": kernel, "reference": reference, "inputs": inputs}
    lines = [f"[ops.{name}]", *(f'{key} = "{module}:{function}"' for key, function in paths.items()), more]
    return "\n".join(lines + [f"[[ops.{name}.{kind}]]\n{table}" for kind, table in tables.items()]) + "\n"
