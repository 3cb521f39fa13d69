"""Render a run as report.html, a single file that needs no network."""

import dataclasses
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from ..records.metrics import WORK_COUNTS
from ..records.run import Run
from . import operators, overview, parameters
from .coverage import describe_uncovered
from .formatting import (
    describe_compiled_cost,
    describe_excess_work,
    describe_params,
    describe_peers,
    describe_throughput,
    format_change,
    format_count,
    format_value,
    metric_label,
)
from .problems import group_problems
from .sweeps import collect_sweeps, roofline_data

# What dashboards/report.html may use besides the run and its chart data.
_TEMPLATE_HELPERS = {
    "describe_compiled_cost": describe_compiled_cost,
    "describe_excess_work": describe_excess_work,
    "describe_params": describe_params,
    "describe_peers": describe_peers,
    "describe_throughput": describe_throughput,
    "describe_uncovered": describe_uncovered,
    "format_change": format_change,
    "format_count": format_count,
    "format_value": format_value,
    "group_problems": group_problems,
    "metric_label": metric_label,
    "operators": operators,
    "overview": overview,
    "parameters": parameters,
    "work_counts": WORK_COUNTS,
}


def render(run: Run) -> str:
    """Return the HTML report of a run, with its styles, scripts and chart data inside it."""
    chart_data = {
        "sweeps": [dataclasses.asdict(sweep) for sweep in collect_sweeps(run)],
        "roofline": roofline_data(run),
        "timeline": msgspec.to_builtins(run.timeline),
    }
    return load_template("report.html").render(_TEMPLATE_HELPERS, run=run, data=chart_data)


def load_template(name: str) -> jinja2.Template:
    """Load a Jinja template from dashboards/. It escapes HTML, and can embed a file with `inline(name)`."""
    folder = _find_dashboards_folder()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["inline"] = lambda file: Markup((folder / file).read_text(encoding="utf-8"))
    return environment.get_template(name)


def _find_dashboards_folder() -> Path:
    """Return the folder of the templates: inside the installed package, or else at the root of this checkout.

    It is found by path, since an import could lead to the templates of another, editable, installation.
    """
    installed = Path(__file__).parents[1] / "dashboards"
    return installed if installed.is_dir() else Path(__file__).parents[3] / "dashboards"
