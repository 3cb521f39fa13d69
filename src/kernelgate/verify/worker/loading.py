"""Imports a problem's reference and its candidate, under fixed names.

A file's own name may be no module's, or another's. The processes that compile a recorded launch import its kernel by
name too, so what to load travels in an environment variable.
"""

import ast
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from ...records.case import Submission
from ..constants import list_assigned_names

Role = Literal["reference", "candidate"]

_VARIABLE = "KERNELGATE_SUBMISSION"
_MODULES_FOLDER = Path(__file__).with_name("modules")


def make_importable(submission: Submission) -> None:
    """Let this process and its children import a submission's files, and the modules beside them."""
    files = {"reference": submission.reference, "candidate": submission.candidate}
    settings = submission.parameters if submission.form == "KernelBench" else {}
    description = {role: os.path.abspath(file) for role, file in files.items()} | {"settings": settings}
    os.environ[_VARIABLE] = ascii(description)
    # Last, so that a neighbour such as `triton.py` hides nothing.
    folders = [str(_MODULES_FOLDER), *map(os.path.abspath, submission.import_folders)]
    sys.path += [folder for folder in folders if folder not in sys.path]


def import_file(role: Role) -> ModuleType:
    """Import and return the reference's module, or the candidate's."""
    return importlib.import_module(f"verified_{role}")


def execute_file(role: Role, namespace: dict[str, Any]) -> None:
    """Run the reference's or the candidate's file in a module's namespace, with the constants that --set replaces."""
    description = ast.literal_eval(os.environ[_VARIABLE])
    file = namespace["__file__"] = description[role]
    tree = ast.parse(Path(file).read_bytes(), file)
    statements = []
    for statement in tree.body:
        statements.append(statement)
        # Each is assigned again at once, so that what the file derives from it follows.
        for name in sorted(list_assigned_names(statement) & description["settings"].keys()):
            [assignment] = ast.parse(f"{name} = {description['settings'][name]!r}").body
            statements.append(assignment)
    tree.body = statements
    exec(compile(tree, file, "exec", dont_inherit=True), namespace)
