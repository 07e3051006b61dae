"""Quantization-aware training for unmodified PyTorch models, with a verified int8 export for CPUs."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# These libraries report to their makers by default, and read the switches when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from qat.analysis.comparison import compare as compare
    from qat.analysis.export import export as export
    from qat.callbacks.export import Int8Export as Int8Export
    from qat.callbacks.resume import Resumable as Resumable
    from qat.callbacks.training import QuantizationAwareTraining as QuantizationAwareTraining
    from qat.config.mapping import QConfigMapping as QConfigMapping
    from qat.config.qconfig import QConfig as QConfig
    from qat.config.schedule import Event as Event
    from qat.engine.checkpoints import restore as restore
    from qat.engine.describe import describe as describe
    from qat.engine.ops.custom import mark_opaque as mark_opaque
    from qat.engine.ops.custom import register_op as register_op
    from qat.engine.prepare import prepare as prepare
    from qat.engine.prepare import set_phase as set_phase
    from qat.engine.prepare import unprepare as unprepare
    from qat.exporting.formats import load as load
    from qat.pretrained.quantize import quantize as quantize
    from qat.support.errors import QatError as QatError
    from qat.tuning.batch_norm import reestimate_batch_norm as reestimate_batch_norm
    from qat.tuning.calibration.calibrate import calibrate as calibrate
    from qat.tuning.distillation import Teacher as Teacher
    from qat.tuning.oscillation import OscillationFreezer as OscillationFreezer

# Imported on first use, so that `import qat` and `qat --help` load neither torch nor Lightning.
_HOMES = {
    "Int8Export": "callbacks.export",
    "Resumable": "callbacks.resume",
    "QuantizationAwareTraining": "callbacks.training",
    "QConfigMapping": "config.mapping",
    "QConfig": "config.qconfig",
    "Event": "config.schedule",
    "restore": "engine.checkpoints",
    "describe": "engine.describe",
    "calibrate": "tuning.calibration.calibrate",
    "prepare": "engine.prepare",
    "set_phase": "engine.prepare",
    "unprepare": "engine.prepare",
    "mark_opaque": "engine.ops.custom",
    "register_op": "engine.ops.custom",
    "QatError": "support.errors",
    "export": "analysis.export",
    "quantize": "pretrained.quantize",
    "load": "exporting.formats",
    "compare": "analysis.comparison",
    "Teacher": "tuning.distillation",
    "OscillationFreezer": "tuning.oscillation",
    "reestimate_batch_norm": "tuning.batch_norm",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
