"""`qat analyze`: which layers lose the accuracy, and the qconfig that wins it back."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from qat.analysis.budget import Unit, least_in_float, ranked_units
from qat.analysis.comparison import compare_replica
from qat.analysis.page import write_page
from qat.cli import display
from qat.cli.build import experiment
from qat.cli.commands.opening import Opened, calibrate, open_checkpoint
from qat.cli.config.job import Job
from qat.cli.config.references import escaped
from qat.cli.config.schema import Config, QConfigs
from qat.engine.copies import cpu_replica, switch_to_int8
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.destination import read_report
from qat.exporting.report import Report
from qat.support.errors import ConfigError, printable
from qat.support.examples import Example
from qat.support.files import replacing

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


def _search(config: Config, opened: Opened, report: Report, units: list[Unit], steps: list[Example]) -> tuple[Any, str]:
    """Returns the qconfig section that meets the budget, and a sentence that describes it."""
    monitor, mode = experiment.monitored(config, opened.built)
    module, set_up_task = opened.built.module, opened.export().task
    if set_up_task is None:
        raise ConfigError("budget needs validation data. Add data=NAME.")
    evaluate = set_up_task(module).evaluate
    assert monitor is not None and config.budget is not None
    reference, scores = report.metrics["float"][monitor], {(): report.metrics["int8"][monitor]}
    allowed = config.budget * max(1, abs(reference))

    def meets(chosen: Any) -> bool:
        if chosen not in scores:
            trial = cpu_replica(module)
            calibrate(opened.prepare(trial, QConfigs(**_with_floats(opened.qconfig, chosen))), steps)
            switch_to_int8(trial)
            scores[chosen] = evaluate(trial)[monitor]
            print(
                f"{len(chosen)} of {len(units)} layers in float: {printable(monitor)} {scores[chosen]:.4g}", flush=True
            )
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


def analyze(job: Job, config: Config) -> None:
    folder = Path(config.output or Path(config.run_dir or "", "analysis"))
    page, figures = folder / "report.html", folder / "analysis.json"
    if (page.exists() or figures.exists()) and read_report(folder / "analysis") is None:
        raise ConfigError(f"{folder} holds files that the analysis would overwrite. Choose another output=FOLDER.")
    with open_checkpoint(job, config, needs_data=True) as opened:
        if config.budget is not None and experiment.monitored(config, opened.built)[0] is None:
            raise ConfigError("budget needs to know which metric. Add export.monitor=NAME.")
        simulation, steps = simulation_of(opened.built.module), opened.training_steps()
        report = opened.scratch_report()
        comparison, advice = compare_replica(simulation, opened.network_calls(steps, _COMPARED_BATCHES)), ""
        display.show_report(report)
        display.show_ranking(comparison)
        if config.budget is not None:
            section, advice = _search(config, opened, report, ranked_units(simulation.plan, comparison.ranking), steps)
            with replacing(folder / "qconfig" / "analyzed.yaml") as file:
                file.write_text(OmegaConf.to_yaml(escaped(section)), "utf-8")
            start = [f"init_from={config.checkpoint}"] if config.checkpoint else []
            command = shlex.join(["--config-dir", str(folder), "qconfig=analyzed", *start])
            print(f"{printable(advice)}\nTo train that, add to your qat train command: {command}")
    Report(report, **comparison).save(figures)
    write_page(page, report, comparison, advice=advice)
    print(f"Wrote {page}")
