"""Writes `report.html`, a page that needs no other file."""

from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from qat.analysis import charts
from qat.analysis.comparison import COLUMNS, Comparison, shown
from qat.analysis.history import History
from qat.exporting.report import Report
from qat.support.files import replacing
from qat.support.tables import size_in_words

MOST_RANGES = 6
_MOST_METRICS = 3
_MOST_BARS = 10


def _number(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def charted_metrics(history: History, report: Report) -> list[str]:
    """The validation metrics come first, as those are the ones that the export is judged by."""
    logged = dict.fromkeys(name for point in history.points for name in point["metrics"])
    return sorted(logged, key=lambda name: name not in report.metrics["int8"])[:_MOST_METRICS]


def write_page(
    path: Path,
    report: Report,
    comparison: Comparison,
    history: History | None = None,
    widths: dict[str, list[float]] | None = None,
    advice: str = "",
) -> None:
    rows, by_name = comparison.layers, {row.site: row for row in comparison.layers}
    latency = {f"{kind}, {name}": ms for name, each in report.latencies().items() for kind, ms in each.items()}
    unit, factor = ("MB", 1e6) if report.size_bytes["float"] >= 1e6 else ("kB", 1e3)
    panels = {
        f"size ({unit})": {name: size / factor for name, size in report.size_bytes.items()},
        "latency (ms)": latency,
    }
    drawn = {"layers": charts.layers(rows), "cost": charts.bars(panels)}
    if comparison.ranking:
        worst = {name: 100 * by_name[name].sensitivity for name in comparison.ranking[:_MOST_BARS]}
        drawn["ranking"] = charts.bars({"error of the outputs (%) with this layer alone quantized": worst})
    if history is not None and (names := charted_metrics(history, report)):
        drawn["metrics"] = charts.metrics(history, names)
    if history is not None and widths:
        drawn["ranges"] = charts.ranges(history, widths)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(number=_number, size=size_in_words)
    template = environment.from_string((resources.files("qat.analysis") / "report.html").read_text("utf-8"))
    columns = {key: title for key, title in COLUMNS.items() if any(row[key] is not None for row in rows)}
    table = [[shown(key, row[key]) for key in columns] for row in rows]
    with replacing(path) as scratch:
        page = template.render(report=report, charts=drawn, columns=columns.values(), table=table, advice=advice)
        scratch.write_text(page, "utf-8")
