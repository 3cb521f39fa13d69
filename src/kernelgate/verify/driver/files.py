"""Reads a problem's files and its candidates' without running them, and turns them into a project's cases."""

import ast
import itertools
import os
import symtable
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from ... import backends
from ...errors import UsageError, suggest
from ...manifest.overrides import parse_overrides
from ...manifest.project import Project, make_project_of_files
from ...manifest.values import case_id
from ...records.case import OWN_TESTS, Case, Form, Params, Submission, is_dtype_key, make_submitted_case, with_precision
from ...run.command_options import VerifyOptions
from ...run.sources import SOURCE_CODE
from ..constants import list_assigned_names

# For each form, the names that its reference defines, and the one that its candidates do.
_NAMES: dict[Form, tuple[set[str], str]] = {
    "KernelBench": ({"Model", "get_inputs", "get_init_inputs"}, "ModelNew"),
    "GPU MODE": ({"generate_input", "ref_kernel"}, "custom_kernel"),
}
_REFERENCE_EXAMPLE = """\
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.relu(x)

    def get_inputs():
        return [torch.randn(8, 100)]

    def get_init_inputs():
        return []"""
_CANDIDATE_EXAMPLES: dict[Form, str] = {
    "KernelBench": "    class ModelNew(torch.nn.Module):\n        def forward(self, x):\n            return launch(x)",
    "GPU MODE": "    def custom_kernel(data):\n        return launch(*data)",
}
_MAX_FILE_BYTES = 16 << 20
_MAX_CASES_PER_CANDIDATE = 1000
# The fraction of --timeout that one call may take in Triton's interpreter. The checks make over a hundred.
_INTERPRETER_FRACTION = 0.02

_Value = bool | int | float | str | list[int | float | str] | None


class _TaskFile(msgspec.Struct):
    """A file that a task's code can import, under `name`."""

    name: str
    source: str


class _Task(msgspec.Struct):
    """What is read of a task.yml."""

    files: list[_TaskFile] = []
    tests: list[dict[str, _Value]] | None = None
    benchmarks: list[dict[str, _Value]] | None = None


def load_problem(options: VerifyOptions) -> Project:
    """Return a project with an operator for each candidate, and a case of it for each of the problem's."""
    root = Path.cwd()
    form = _recognise_form(options.reference)
    _require_usable_candidates(options.candidates, form)
    task = _read_task(options.reference.with_name("task.yml")) if form == "GPU MODE" else _Task()
    shared = [options.reference, *(options.reference.parent / file.source for file in task.files)]
    shared = [file for file in shared if file.is_file()]
    problem_cases = _list_problem_cases(options, form, task)

    cases = []
    for candidate in options.candidates:
        folders = dict.fromkeys(os.path.relpath(file.resolve().parent, root) for file in (*shared, candidate))
        for parameters, is_benchmark in problem_cases:
            submission = Submission(
                reference=os.path.relpath(options.reference.resolve(), root),
                candidate=os.path.relpath(candidate.resolve(), root),
                form=form,
                parameters=parameters,
                import_folders=tuple(folders),
                allows_torch=options.allow_torch,
                is_benchmark=is_benchmark,
                interpreter_seconds=options.timeout * _INTERPRETER_FRACTION,
            )
            cases.append(_make_case(options, candidate.stem, submission))
    return make_project_of_files(root, options.reference, cases, _list_source_files([*shared, *options.candidates]))


def _make_case(options: VerifyOptions, name: str, submission: Submission) -> Case:
    """Return a candidate's case. A benchmark is too large for anything but a GPU."""
    kinds = backends.device_kinds()
    case = with_precision(make_submitted_case(name, submission), options.precision)
    peers = {
        peer: callee for peer, callee in case.operator.peers.items() if peer == "eager" or options.compiles_reference
    }
    return replace(
        case,
        operator=replace(case.operator, peers=peers),
        id=case_id(name, submission.parameters),
        # A problem spells dtypes as it likes, and a case's must be torch's.
        params={key: value for key, value in submission.parameters.items() if not is_dtype_key(key)},
        devices=[device for device, kind in kinds.items() if kind.needs_gpu or not submission.is_benchmark],
    )


def _recognise_form(reference: Path) -> Form:
    """Return the form in which a problem is written, or raise a UsageError that shows one."""
    try:
        names = _list_defined_names(reference)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{reference}: is not valid Python: {error}") from None
    for form, (required, _) in _NAMES.items():
        if required <= names:
            return form
    raise UsageError(
        f"{reference}: a problem defines Model, get_inputs and get_init_inputs, as in KernelBench, or generate_input "
        f"and ref_kernel, as in GPU MODE. It comes before its candidates. For example:\n\n{_REFERENCE_EXAMPLE}"
    )


def _require_usable_candidates(candidates: Sequence[Path], form: Form) -> None:
    """Raise UsageError if two candidates have one name, or if none has the problem's form.

    A broken one among others just fails, so that a program's batch is not lost to it.
    """
    by_name: dict[str, Path] = {}
    for candidate in candidates:
        if candidate.stem in by_name or candidate.stem == OWN_TESTS:
            raise UsageError(f"{candidate}: a candidate goes by its file's stem, and {candidate.stem!r} is taken")
        by_name[candidate.stem] = candidate
    _, name = _NAMES[form]
    may_define = [_may_define(candidate, name) for candidate in candidates]
    if not any(may_define):
        example = _CANDIDATE_EXAMPLES[form]
        raise UsageError(f"{candidates[0]}: a candidate for a {form} problem defines {name}, as in:\n\n{example}")


def _may_define(file: Path, name: str) -> bool:
    """Return whether a file may define a name. One that is not valid Python may, and fails when it is imported."""
    try:
        return name in _list_defined_names(file) or b"import *" in _read(file)
    except (SyntaxError, ValueError):
        return True


def _list_defined_names(file: Path) -> set[str]:
    """Return the names that a Python file assigns, defines or imports at its top level."""
    table = symtable.symtable(_read(file), str(file), "exec")  # type: ignore[arg-type]
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def _read(file: Path) -> bytes:
    """Return a file's contents. Raise UsageError if it cannot be read, or is too large."""
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise UsageError(f"{file}: is larger than {_MAX_FILE_BYTES >> 20} MiB")
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"{file}: cannot be read: {error.strerror}") from None


def _read_task(file: Path) -> _Task:
    """Read GPU MODE's description of a task, if there is one."""
    if not file.exists():
        return _Task()
    try:
        return msgspec.convert(yaml.safe_load(_read(file)) or {}, _Task)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from None


def _list_problem_cases(options: VerifyOptions, form: Form, task: _Task) -> list[tuple[Params, bool]]:
    """Return the parameters of each of a problem's cases, with --set applied, and whether it is only a benchmark."""
    overrides = parse_overrides(options.settings)
    if form == "KernelBench":
        constants = set().union(*map(list_assigned_names, ast.parse(_read(options.reference)).body))
        for name in overrides.keys() - constants:
            raise UsageError(f"--set: {options.reference} assigns no constant {name!r}; {suggest(name, constants)}")
    listed: list[tuple[dict[str, Any], bool]] = [(parameters, False) for parameters in task.tests or []]
    listed += [(parameters, bool(task.tests)) for parameters in task.benchmarks or []]
    cases: dict[str, tuple[Params, bool]] = {}
    for (parameters, is_benchmark), *values in itertools.product(listed or [({}, False)], *overrides.values()):
        parameters = parameters | dict(zip(overrides, values, strict=True))
        cases.setdefault(case_id("", parameters), (parameters, is_benchmark))
        if len(cases) > _MAX_CASES_PER_CANDIDATE:
            raise UsageError(f"{options.reference}: has over {_MAX_CASES_PER_CANDIDATE:,} cases")
    return list(cases.values())


def _list_source_files(named: Sequence[Path]) -> list[Path]:
    """Return the files that are named, and the source code that lies beside them, which they may import or compile."""
    files = {file.resolve() for file in named}
    for folder in {file.parent for file in files}:
        files.update(path for path in folder.iterdir() if SOURCE_CODE.fullmatch(path.name) and path.is_file())
    return sorted(path for path in files if not path.is_symlink())
