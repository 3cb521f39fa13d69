"""Write a working starter project into this folder. No file that is there is changed."""

import argparse
import contextlib
import json
import os
import re
from pathlib import Path

from ..backends import device_kinds
from ..errors import UsageError

_STARTER = Path(__file__).parents[1] / "starter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add no arguments, since `kernelgate init` takes none."""


def run(arguments: argparse.Namespace) -> int:
    """Create a GitHub workflow, a noxfile and a starter manifest in the working directory, where they are missing."""
    from ..manifest.project import find_manifest

    workflow_path, workflow_text = _place_workflow(_read_template("workflow.yml"))
    files = {workflow_path: workflow_text}
    noxfile = Path("noxfile.py")
    has_other_sessions = noxfile.exists() and b"kernelgate" not in noxfile.read_bytes()
    noxfile_name = "noxfile_kernelgate.py" if has_other_sessions else "noxfile.py"
    files[noxfile_name] = _read_template("sessions.py")
    if manifest := find_manifest(Path.cwd()):
        print(f"kept     {manifest.relative_to(Path.cwd())}")
    else:
        files |= _render_starter_suite()
    for name, text in files.items():
        action = "created" if _create_if_missing(Path(name), text) else "kept"
        print(f"{action:8} {name}")
    if has_other_sessions:
        print("noxfile.py was there already, so use `nox -f noxfile_kernelgate.py`, or copy the sessions over.")
    print(
        "Next: kernelgate correctness; kernelgate perf --accept; and once it is committed, kernelgate gate --base REF"
    )
    return 0


def _read_template(name: str) -> str:
    """Return the text of one of the starter files that come with kernelgate."""
    return (_STARTER / name).read_text(encoding="utf-8")


def _render_starter_suite() -> dict[str, str]:
    """Return the text of an example operator, its manifest and the manifest's schema, by their paths."""
    from ..manifest import json_schema

    module = "kernelgate_square" if Path("suites/square.py").exists() else "square"
    return {
        f"suites/{module}.py": _read_template("square.py"),
        "suites/manifest.toml": _read_template("manifest.toml").replace("suites.square:", f"suites.{module}:"),
        "suites/manifest.schema.json": json_schema.render(list(device_kinds())),
    }


def _place_workflow(text: str) -> tuple[str, str]:
    """Return the path for the GitHub workflow, and its text adapted to a project in a subfolder of its repository.

    GitHub reads workflows only at the top of a repository.
    """
    from .. import git

    here = top = Path.cwd().resolve()
    with contextlib.suppress(UsageError):
        top = git.top_level(here)
    if top == here:
        return ".github/workflows/kernelgate.yml", text
    inner = here.relative_to(top).as_posix()
    if "${{" in inner:
        raise UsageError(f"GitHub would take part of this folder's name for an expression: {inner}")
    name = re.sub(r"[^\w.-]+", "-", f"kernelgate-{inner}")
    text = text.replace("name: kernelgate\n", f"name: {name}\n").replace("kernelgate-compiled-", f"{name}-compiled-")
    text = text.replace('PROJECT: "."', f"PROJECT: {json.dumps(inner, ensure_ascii=False)}")
    return os.path.relpath(top / f".github/workflows/{name}.yml", here), text


def _create_if_missing(path: Path, text: str) -> bool:
    """Write a file unless something is at its path already, and return whether it was written."""
    if path.exists() or path.is_symlink():
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror} ({error.filename})") from None
    return True
