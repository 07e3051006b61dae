"""`describe`: shows a prepared model's plan as a table."""

from collections import Counter

from torch import nn

from qat.config.runtimes import RUNTIMES
from qat.engine.planning.plan import Layer, Plan, Site
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.numerics.activations import Factors

COLUMNS = ("site", "runs as", "weight", "ranges", "rule", "note")


def _weight(site: Site) -> str:
    if site.layer is None:
        return ""
    if site.layer.scheme == "float16":
        return "fp16"
    if site.layer.spec.group_size is not None:
        unit = f"group of {site.layer.spec.group_size}"
    elif site.layer.spec.per_channel:
        unit = "channel"
    elif site.layer.blocks > 1:
        unit = "gate"
    else:
        unit = "tensor"
    lowest, highest = site.layer.spec.integer_range
    return f"{lowest}..{highest} per {unit}"


def _equalization(factors: Factors | None) -> str:
    if factors is None or factors.outliers is None:
        return "" if factors is None else " equalized"
    return f" equalized ({len(factors.outliers)} outlier{'s' * (len(factors.outliers) > 1)} in float)"


def how_sites_run(plan: Plan, runtime: str) -> dict[int, str]:
    """Each site's status, unless the runtime has no int8 kernel for it."""
    in_float = plan.on_float_kernels(RUNTIMES[runtime].kernels)
    return {site.id: "float kernel" if site.id in in_float else site.status for site in plan.sites}


def plan_rows(simulation: Simulation) -> list[tuple[str, ...]]:
    """One row per site, in the order of `COLUMNS`."""
    simulation.range_updates.settle()
    low, high, seen = (column.tolist() for column in simulation.ranges.bounds(slice(None)))
    skipped = simulation.skipped_updates()

    def shown(side: str, index: int) -> str:
        quantizer = simulation.plan.quantizers[index]
        bounds = f" [{low[index] + 0:.3g}, {high[index]:.3g}]" if seen[index] else ""
        skips = f" ({skipped[quantizer.name]} updates skipped)" if quantizer.name in skipped else ""
        equalized = _equalization(simulation.adjustments.factors.get(index))
        return f"{side} {quantizer.spec.steps.bit_length()} bit{bounds}{equalized}{skips}"

    rows: list[tuple[str, ...]] = []
    runs_as = how_sites_run(simulation.plan, simulation.plan.runtime)
    for site in simulation.plan.sites:
        ranges = [shown("in", entry.quantizer) for entry in site.inputs if entry.own]
        if (own := simulation.adjustments.own_factors.get(site.id)) is not None:
            ranges.append(f"in 8 bit{' by token' * own.by_token}{_equalization(own)}")
        ranges += [shown("gate", index) for index in site.gate]
        ranges += [] if site.output is None else [shown("out", site.output)]
        rows.append((site.name, runs_as[site.id], _weight(site), ", ".join(ranges), site.rule, site.note))
        points = (index for sweep in site.sweeps for _, index in sweep.points)
        rows += [(simulation.plan.quantizers[i].name, site.status, "", shown("out", i), site.rule, "") for i in points]
    return rows


def summary(simulation: Simulation) -> str:
    plan = simulation.plan
    layers = sum(site.layer is not None for site in plan.sites)
    floats = sum(site.status == "float" for site in plan.sites)
    share = plan.float_share
    left = f" ({share.weights:.1%} of the weights, {share.arithmetic:.1%} of the arithmetic)" if share else ""
    return (
        f"{plan.runtime}, target {plan.target}: {layers} quantized layers, {len(plan.quantizers)} activation ranges, "
        f"{floats} of {len(plan.sites)} sites in float{left}"
    )


def as_table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(model: nn.Module) -> str:
    """A table of how each op of a prepared model runs.

    There is a row for each site, which is one op at one place in the model's code. It gives the weight's integer range,
    the activation ranges, the mapping's rule that applied, and why the op is fused or stays in float.

    Args:
        model: A prepared model, or a wrapper such as DDP around one.

    Example:
        >>> import qat, torch
        >>> model = qat.prepare(torch.nn.Linear(8, 2), example_inputs=torch.randn(4, 8))
        >>> print(qat.describe(model))
        site    runs as  weight               ranges    rule    note
        linear  int8     -63..63 per channel  in 8 bit  global
        onnxruntime, target x86: 1 quantized layers, 1 activation ranges, 0 of 1 sites in float (11.1% of the ...
    """
    simulation = simulation_of(model)
    return f"{as_table([COLUMNS, *plan_rows(simulation)])}\n{summary(simulation)}"


def schemes_in_words(plan: Plan) -> str:
    """How many layers have which qconfig, as in "20 layers static, 8-bit weights"."""

    def words(layer: Layer) -> str:
        groups = f" in groups of {layer.spec.group_size}" if layer.spec.group_size else ""
        return "float16" if layer.scheme == "float16" else f"{layer.scheme}, {layer.spec.bits}-bit weights{groups}"

    counts = Counter(words(site.layer) for site in plan.sites if site.layer)
    layers = (f"{count} layer{'s' * (count > 1)} {kind}" for kind, count in counts.most_common())
    return f"{'; '.join(layers)}; for {plan.runtime} on {plan.target}"
