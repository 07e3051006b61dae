"""`qat analyze`: which layers lose the accuracy, and the qconfig that wins it back."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from qat.analysis.budget import Unit, least_in_float, ranked_units
from qat.analysis.comparison import compare_replica
from qat.analysis.explained import export_explained
from qat.analysis.page import write_page
from qat.cli import display, experiment, stored
from qat.cli.opening import Opened, open_checkpoint
from qat.cli.schema import Config, QConfigs
from qat.engine.examples import Example
from qat.engine.replica import cpu_replica, switch_to_int8
from qat.engine.simulation import simulation_of
from qat.errors import ConfigError
from qat.export.report import Limits, Report
from qat.files import replacing
from qat.tuning.calibration import calibrate

#: The comparison runs on the first training batches.
_COMPARED_BATCHES = 2


def _with_floats(qconfig: QConfigs, units: Sequence[Unit]) -> dict[str, Any]:
    section = qconfig.model_dump(mode="json", exclude_unset=True)
    for rule in (rule for unit in units for rule in unit.rules):
        if isinstance(rule, str):
            section.setdefault("modules", {})[rule] = "float"
        else:
            section.setdefault("calls", []).append(
                dict(zip(("module", "type", "index", "qconfig"), (*rule, "float"), strict=True))
            )
    return section


def _search(
    config: Config, opened: Opened, report: Report, units: list[Unit], inputs: list[Example]
) -> tuple[Any, str]:
    """(the qconfig section that meets the budget, a sentence about it)."""
    (monitor, mode), module, evaluate = (
        experiment.monitored(config, opened.built),
        opened.built.module,
        opened.evaluator(),
    )
    assert monitor is not None and config.budget is not None
    reference, scores = report.metrics["float"][monitor], {(): report.metrics["int8"][monitor]}
    allowed = config.budget * max(1, abs(reference))

    def meets(chosen: Any) -> bool:
        if chosen not in scores:
            trial = cpu_replica(module)
            calibrate(opened.prepare(trial, QConfigs(**_with_floats(opened.qconfig, chosen))), inputs)
            switch_to_int8(trial)
            scores[chosen] = evaluate(trial)[monitor]
            print(f"{len(chosen)} of {len(units)} layers in float: {monitor} {scores[chosen]:.4g}", flush=True)
        return (reference - scores[chosen]) * (1 if mode == "max" else -1) <= allowed + 1e-9

    chosen: Any = least_in_float(units, meets)
    share = sum(unit.weights for unit in chosen) / sum(unit.weights for unit in units)
    names = ", ".join(
        rule if isinstance(rule, str) else f"{rule[0]}:{rule[1]}" for unit in chosen for rule in unit.rules
    )
    if len(chosen) == len(units):
        raise ConfigError(f"Only a model with every layer in float meets budget={config.budget:g}. Allow a larger one.")
    score = scores[chosen]
    sentence = f"With {names or 'nothing more'} in float ({share:.1%} of the weights), {monitor} is {score:.4g}"
    return _with_floats(opened.qconfig, chosen), f"{sentence}, within {config.budget:g} of the float {reference:.4g}."


def analyze(config: Config) -> None:
    folder = Path(config.output or Path(config.run_dir or "", "analysis"))
    opened = open_checkpoint(config, needs_data=True)
    if config.budget is not None and experiment.monitored(config, opened.built)[0] is None:
        raise ConfigError("budget needs to know which metric. Add export.monitor=NAME.")
    module, limits = opened.built.module, Limits(**experiment.export_limits(config, opened.built))
    inputs = opened.training_inputs(max(config.schedule.calibration_steps, 1))
    with TemporaryDirectory() as scratch:
        path = Path(scratch, f"model.{config.export.format}")
        report, _, _ = export_explained(module, opened.network, path, opened.example, limits, opened.evaluator())
    comparison, advice = compare_replica(simulation_of(module), inputs[:_COMPARED_BATCHES]), ""
    display.show_report(report)
    display.show_ranking(comparison)
    if config.budget is not None:
        section, advice = _search(config, opened, report, ranked_units(simulation_of(module).plan, comparison), inputs)
        with replacing(folder / "qconfig" / "analyzed.yaml") as file:
            file.write_text(yaml.safe_dump(stored.escaped(section), sort_keys=False), "utf-8")
        start = [f"init_from={config.checkpoint}"] if config.checkpoint else []
        command = shlex.join(["--config-dir", str(folder), "qconfig=analyzed", *start])
        print(f"{advice}\nTo train that, add to your qat train command: {command}")
    Report(report, **comparison).save(folder / "analysis.json")
    write_page(folder / "report.html", report, comparison, advice=advice)
    print(f"Wrote {folder / 'report.html'}")
