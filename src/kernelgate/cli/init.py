"""Write a working starter project into this folder. No file that is there is changed."""

import argparse
import contextlib
import json
import os
import re
from pathlib import Path

from ..backends import kinds
from ..errors import UsageError

_STARTER = Path(__file__).parents[1] / "starter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since the command takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    from ..manifest import json_schema
    from ..manifest.project import manifest_of

    def starter(name: str) -> str:
        return (_STARTER / name).read_text(encoding="utf-8")

    files = dict([_workflow(starter("workflow.yml"))])
    noxfile = Path("noxfile.py")
    has_other_sessions = noxfile.exists() and b"kernelgate" not in noxfile.read_bytes()
    files["noxfile_kernelgate.py" if has_other_sessions else "noxfile.py"] = starter("sessions.py")
    if manifest := manifest_of(Path.cwd()):
        print(f"kept     {manifest.relative_to(Path.cwd())}")
    else:
        module = "kernelgate_square" if Path("suites/square.py").exists() else "square"
        files[f"suites/{module}.py"] = starter("square.py")
        files["suites/manifest.toml"] = starter("manifest.toml").replace("suites.square:", f"suites.{module}:")
        files["suites/manifest.schema.json"] = json_schema.render(list(kinds()))
    for name, text in files.items():
        print(f"{'created' if _create(Path(name), text) else 'kept':8} {name}")
    if has_other_sessions:
        print("noxfile.py was there already, so use `nox -f noxfile_kernelgate.py`, or copy the sessions over.")
    print(
        "Next: kernelgate correctness; kernelgate perf --accept; and once it is committed, kernelgate gate --base REF"
    )
    return 0


def _workflow(text: str) -> tuple[str, str]:
    """Give the workflow's path and text. GitHub reads workflows only at the top of a repository."""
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


def _create(path: Path, text: str) -> bool:
    if path.exists() or path.is_symlink():
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror} ({error.filename})") from None
    return True
