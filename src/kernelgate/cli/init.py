"""Write a working starter project into this folder. No file that is there is changed."""

import argparse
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

    files = {".github/workflows/kernelgate.yml": starter("workflow.yml")}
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
