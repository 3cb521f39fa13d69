"""report.html: one file that needs no network."""

import dataclasses
import importlib.util
from pathlib import Path

import jinja2
from markupsafe import Markup

from ..records.run import Run
from . import overview, wording
from .sweeps import sweeps


def render(run: Run) -> str:
    folder = _dashboards_folder()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        run=run,
        sweeps=[dataclasses.asdict(sweep) for sweep in sweeps(run)],
        overview=overview,
        wording=wording,
        inline=lambda name: Markup((folder / name).read_text(encoding="utf-8")),
    )


def _dashboards_folder() -> Path:
    spec = importlib.util.find_spec("kernelgate.dashboards")
    if spec and spec.origin:
        return Path(spec.origin).parent
    return Path(__file__).parents[3] / "dashboards"  # run from a checkout that was never installed
