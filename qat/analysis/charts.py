"""The report's charts, as SVG to put into the page."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from qat.analysis.history import History

_COLOURS = ("#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed", "#475569")
_PHASES = {"float": "#f1f5f9", "quantized": "#dbeafe", "BN frozen": "#dcfce7", "ranges frozen": "#fef3c7"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "lines.markersize": 4,
}


@contextmanager
def _drawing(svg: list[str], columns: int = 1, height: float = 3.0) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((10, height), layout="constrained")
        yield figure.subplots(1, columns, squeeze=False)[0]
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg.append(text.getvalue()[text.getvalue().index("<svg") :])


def _over_epochs(axes: Any, history: History) -> list[Any]:
    """Shades the phases, and returns a patch of each for a legend."""
    end, patches = history.points[-1]["epoch"], {}
    for (start, name), (stop, _) in zip(history.phases, [*history.phases[1:], (end, "")], strict=True):
        patches[name] = axes.axvspan(start, stop, color=_PHASES[name], label=name, linewidth=0)
    axes.set(xlabel="epochs done", xlim=(0, end * 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=end >= 2))
    return list(patches.values())


def metrics(history: History, names: Sequence[str]) -> str:
    svg: list[str] = []
    with _drawing(svg, len(names)) as columns:
        for axes, name in zip(columns, names, strict=True):
            patches = _over_epochs(axes, history)
            known = [point for point in history.points if name in point["metrics"]]
            axes.plot([point["epoch"] for point in known], [point["metrics"][name] for point in known], marker="o")
            axes.set_title(name)
        axes.figure.legend(handles=patches, loc="outside lower center", ncols=4)
    return svg[0]


def ranges(history: History, widths: Mapping[str, Sequence[float]]) -> str:
    svg: list[str] = []
    with _drawing(svg) as (axes,):
        _over_epochs(axes, history)
        epochs = [point["epoch"] for point in history.points]
        lines = [axes.plot(epochs, series, marker="o")[0] for series in widths.values()]
        axes.set(ylabel="high - low", ylim=(0, None))
        axes.legend(lines, [name[-44:] for name in widths], loc="upper left", bbox_to_anchor=(1, 1))
    return svg[0]


def layers(rows: Sequence[Mapping[str, Any]]) -> str:
    series = {
        "simulated_snr_db": "simulated against float, so far",
        "weight_snr_db": "its weights alone",
        "activation_snr_db": "its worst activation alone",
    }
    svg: list[str] = []
    with _drawing(svg) as (axes,):
        for (key, label), style in zip(series.items(), ("o-", "s", "^"), strict=True):
            if known := [(index + 1, row[key]) for index, row in enumerate(rows) if row[key] is not None]:
                axes.plot(*zip(*known, strict=True), style, label=label)
        axes.set(xlabel="quantized op, in the model's order", ylabel="signal to noise (dB)")
        axes.set_ylim(min(axes.get_ylim()[0], 0), min(axes.get_ylim()[1] + 3, 80))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y", color="#e2e8f0")
        axes.figure.legend(loc="outside lower center", ncols=3)
    return svg[0]


def bars(panels: Mapping[str, Mapping[str, float]]) -> str:
    svg: list[str] = []
    with _drawing(svg, len(panels), 0.7 + 0.32 * max(map(len, panels.values()))) as columns:
        for axes, (title, values) in zip(columns, panels.items(), strict=True):
            colours = ["#94a3b8" if name.startswith("float") else _COLOURS[0] for name in values]
            drawn = axes.barh(range(len(values)), list(values.values()), color=colours, height=0.65)
            axes.bar_label(drawn, fmt=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}", padding=4)
            axes.set(title=title, xticks=[], yticks=range(len(values)), yticklabels=[name[-60:] for name in values])
            axes.margins(x=0.15)
            axes.invert_yaxis()
            axes.spines["bottom"].set_visible(False)
    return svg[0]
