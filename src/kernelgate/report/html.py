"""report.html: one file that needs no network."""

import dataclasses
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from ..records.metrics import WORK_COUNTS
from ..records.run import Run
from . import coverage, grid_map, operators, overview, problems, wording
from .sweeps import roofline, sweeps


def render(run: Run) -> str:
    data = {
        "sweeps": [dataclasses.asdict(sweep) for sweep in sweeps(run)],
        "roofline": roofline(run),
        "timeline": msgspec.to_builtins(run.timeline),
    }
    return template("report.html").render(
        run=run,
        data=data,
        overview=overview,
        operators=operators,
        entries=problems.entries,
        work_counts=WORK_COUNTS,
        wording=wording,
        grid_map=grid_map,
        coverage=coverage,
    )


def template(name: str) -> jinja2.Template:
    folder = _dashboards_folder()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["inline"] = lambda file: Markup((folder / file).read_text(encoding="utf-8"))
    return environment.get_template(name)


def _dashboards_folder() -> Path:
    """Return the folder of the templates: inside the installed package, or else at the root of this checkout.

    It is found by path, since an import could lead to the templates of another, editable, installation.
    """
    installed = Path(__file__).parents[1] / "dashboards"
    return installed if installed.is_dir() else Path(__file__).parents[3] / "dashboards"
