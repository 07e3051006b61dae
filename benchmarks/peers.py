"""The other frameworks, each with its documented defaults for x86."""

import copy
import logging
import os
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.jit import _freeze, _script, _trace

# NNCF and OpenVINO report to their makers, unless they find no telemetry package.
sys.modules.setdefault("openvino_telemetry", None)
os.environ["NNCF_CI"] = "1"
# torch 2.16 made these private. OpenVINO's converter calls them, and torch.ao's models are fastest when frozen.
torch.jit.trace, torch.jit.script, torch.jit.freeze = _trace.trace, _script.script, _freeze.freeze


def fx_training(model: nn.Module, x: Tensor) -> nn.Module:
    return quantize_fx.prepare_qat_fx(model.train(), quantization.get_default_qat_qconfig_mapping("x86"), (x,))


@torch.no_grad()
def fx_calibrated(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    mapping = quantization.get_default_qconfig_mapping("x86")
    observed = quantize_fx.prepare_fx(copy.deepcopy(model).eval(), mapping, (batches[0],))
    for x in batches:
        observed(x)
    return quantize_fx.convert_fx(observed)


def ao_dynamic(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    return quantization.quantize_dynamic(model.eval(), {nn.Linear})


def pt2e_training(model: nn.Module, x: Tensor) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return prepare_qat_pt2e(torch.export.export(model.train(), (x,)).module(), quantizer)


def nncf_quantized(model: nn.Module, batches: Sequence[Tensor], transformer: bool = False) -> nn.Module:
    """Calibrated, and ready to train. Its overflow fix is on, as our default target's is."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    return nncf.quantize(
        model.eval(),
        nncf.Dataset(list(batches)),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
    )


def in_openvino(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    import openvino

    converted = openvino.convert_model(model.eval(), example_input=x.contiguous(), input=[-1, *x.shape[1:]])
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: torch.from_numpy(compiled(x.contiguous().numpy())[0])
