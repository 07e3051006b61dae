"""`qat quantize`: a pretrained model and unlabelled samples give a checked file."""

import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from qat.cli import display
from qat.cli.build import targets
from qat.cli.build.cluster import Cluster, detect_cluster, limit_threads, local_ranks
from qat.cli.build.mapping import mapping_from, require_recurrent_layers
from qat.cli.commands.output import checked_output_path, output_path
from qat.cli.config.job import Job
from qat.cli.config.schema import Config, validated
from qat.cli.process import reporting_errors, silence_libraries
from qat.cli.run import ranks
from qat.config.limits import Limits
from qat.engine import checkpoints
from qat.exporting.destination import report_of
from qat.exporting.pipeline import FailedCheck
from qat.exporting.report import Report
from qat.pretrained.quantize import Quantization
from qat.pretrained.samples import Reading
from qat.support.distributed import Ranks
from qat.support.errors import ConfigError, QatError, require_one_of

#: The recipes' loaders give a model a new head. These keep its own.
_WITH_OWN_HEAD = {
    "qat.tasks.models.timm_model": "from_timm",
    "qat.tasks.models.torchvision_model": "from_torchvision",
    "qat.tasks.detection.torchvision_detector": "from_torchvision",
    "qat.tasks.models.huggingface_classifier": "from_huggingface",
    "qat.tasks.language_model.huggingface_language_model": "from_huggingface",
}


def quantize(job: Job, config: Config) -> Any:
    if not (job.given.keys() & {"model", "model._target_"}):
        raise ConfigError(
            "qat quantize needs a model. Add model=timm, torchvision or huggingface, and model.name=NAME."
        )
    if config.samples is None:
        raise ConfigError("qat quantize needs samples. Add samples=FOLDER, or a text file, a table or an .npz file.")
    if not config.qconfig.quantizes:
        raise ConfigError("A model that is all in float has nothing to export. Name a scheme, such as qconfig=static.")
    require_one_of("trainer.accelerator", config.trainer["accelerator"], ("auto", "cpu", "gpu", "cuda"))
    cluster, count = detect_cluster(), local_ranks(config.trainer)
    if cluster is not None and count != cluster.per_node:
        job.refuse(("trainer.devices",), f"{cluster.launcher} has started {cluster.per_node} ranks here. Leave it out.")
    if cluster is not None or count == 1:
        return _on_this_rank(job, config, cluster)
    if status := ranks.launch(count, functools.partial(_as_launched_rank, job)):
        raise QatError(f"A rank stopped with exit status {status}.")
    return report_of(output_path(job, config))


def _as_launched_rank(job: Job) -> None:
    silence_libraries()
    sys.path.extend(job.import_paths)
    cluster = detect_cluster()
    with reporting_errors(), ranks.leaving_errors_to_rank_zero(cluster):
        _on_this_rank(job, validated(job.values), cluster)


def _device(settings: dict[str, Any], cluster: Cluster | None) -> torch.device:
    if settings["accelerator"] == "cpu" or (settings["accelerator"] == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    local = cluster.rank % cluster.per_node if cluster else 0
    index = settings["devices"][local] if isinstance(settings["devices"], list) else local
    if index >= torch.cuda.device_count():
        raise ConfigError(f"This machine has no GPU {index}. Lower trainer.devices, or add trainer.accelerator=cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _model(config: Config) -> nn.Module:
    section = dict(config.model)
    if (loader := _WITH_OWN_HEAD.get(section.get("_target_", ""))) is not None:
        section["_target_"] = f"qat.pretrained.models.{loader}"
        if config.init_from:
            section["pretrained"] = False
        elif not section.get("pretrained", True):
            raise ConfigError("model.pretrained=false leaves the weights random. Add init_from=FILE.")
    torch.manual_seed(0)  # All ranks build the same.
    if not isinstance(model := targets.build("model", section), nn.Module):
        raise ConfigError(f"model._target_ gives a {type(model).__name__}. It must give a torch.nn.Module.")
    if config.init_from:
        checkpoints.load_weights(model, checkpoints.split(checkpoints.read_checkpoint(config.init_from))[0])
    require_recurrent_layers(config.qconfig, model)
    return model


def _limits(job: Job, config: Config) -> dict[str, Any]:
    values = config.export.model_dump(exclude={"enabled", "format", "generate", "max_samples", "mode"})
    return {
        key: value for key, value in values.items() if f"export.{key}" in job.given or value != getattr(Limits, key)
    }


def _on_this_rank(job: Job, config: Config, cluster: Cluster | None) -> Report:
    limit_threads(cluster)
    device, is_first = _device(config.trainer, cluster), cluster is None or cluster.rank == 0
    if cluster is not None:
        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            raise ConfigError("The ranks do not know where to meet. Set MASTER_ADDR and MASTER_PORT, or use torchrun.")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", rank=cluster.rank, world_size=cluster.size)
    Ranks.all().on_first(lambda: checked_output_path(job, config))
    path, qconfig = output_path(job, config), config.qconfig
    runtime = qconfig.runtime if "runtime" in qconfig.model_fields_set else None
    settings = (mapping_from(qconfig), runtime, qconfig.target, config.export.generate, config.learning_rate)
    preprocess = config.preprocess and targets.locate("preprocess", {"_target_": config.preprocess})
    texts = config.text_column, config.max_length, config.encoding
    reading = Reading(config.batch_size, config.calibration_samples, preprocess or None, *texts)
    quantization = Quantization(path, config.steps, *settings, _limits(job, config), config.budget)
    try:
        report = quantization.run(_model(config).to(device), config.samples, reading)
    except FailedCheck as error:
        if is_first:
            display.show_report(error.report)
        raise
    if is_first:
        display.show_report(report, path)
    if cluster is not None:
        dist.destroy_process_group()
    return report
