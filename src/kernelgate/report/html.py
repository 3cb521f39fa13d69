"""Render a run as report.html, a single file that needs no network."""

from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from ..records.metrics import WORK_COUNTS
from ..records.run import Run
from ..shortening import join_some, shorten
from . import manual, overview, parameters
from .coverage import describe_uncovered
from .formatting import (
    describe_change,
    describe_compiled_cost,
    describe_excess_work,
    describe_peers,
    describe_throughput,
    format_change,
    format_count,
    format_value,
    metric_label,
    name_case,
)
from .outline import outline_run
from .sweeps import collect_sweeps, roofline_data

# What dashboards/report.html may use besides the run and its chart data.
_TEMPLATE_HELPERS = {
    "describe_compiled_cost": describe_compiled_cost,
    "describe_excess_work": describe_excess_work,
    "describe_change": describe_change,
    "describe_peers": describe_peers,
    "describe_throughput": describe_throughput,
    "describe_uncovered": describe_uncovered,
    "format_change": format_change,
    "format_count": format_count,
    "format_value": format_value,
    "join_some": join_some,
    "manual": manual,
    "name_case": name_case,
    "shorten": shorten,
    "metric_label": metric_label,
    "overview": overview,
    "parameters": parameters,
    "work_counts": WORK_COUNTS,
}


def render(run: Run) -> str:
    """Return the HTML report of a run, with its styles, scripts and chart data inside it."""
    outline, sweeps = outline_run(run), collect_sweeps(run)
    checks = [problem.check for problem in (*outline.problems, *outline.old_problems) if problem.check]
    anchors = [anchor for anchor in dict.fromkeys(map(manual.get_anchor, checks)) if manual.read_section(anchor)]
    chart_data = {
        "sweeps": [vars(sweep) for sweep in sweeps],
        "roofline": roofline_data(run),
        "timeline": msgspec.to_builtins(run.timeline) if len(run.timeline) > 1 else [],
    }
    return load_template("report.html").render(
        _TEMPLATE_HELPERS,
        run=run,
        outline=outline,
        data=chart_data,
        charted_metrics={point["metric"] for sweep in sweeps for point in sweep.points},
        manual_sections={anchor: manual.render_section(anchor) for anchor in anchors},
    )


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
