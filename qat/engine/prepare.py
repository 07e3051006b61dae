"""`prepare` and `set_phase`: quantization-aware training without Lightning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qat.config.mapping import QConfigMapping, as_mapping
from qat.config.names import covers, require_module
from qat.config.runtimes import DEFAULT_RUNTIME, target_for
from qat.engine import saved_folders, stored_state
from qat.engine.intercept.adapters import MergedAdapters, lora_layers
from qat.engine.intercept.scope import Scope
from qat.engine.planning.plan import Plan
from qat.engine.planning.planner import make_plan
from qat.engine.simulation.simulation import Simulation, modules_under, simulation_of, simulations_in
from qat.engine.tracing.passes import trace
from qat.support.errors import ConfigError
from qat.support.examples import as_examples
from qat.support.torch_private import compiled_inside
from qat.support.tracing_speed import garbage_collector_paused
from qat.support.unchanged import own_memory


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, `torch.compile` and weight averaging."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | torch.optim.swa_utils.AveragedModel):
            model = model.module
        elif (inner := compiled_inside(model)) is not None:
            model = inner
        else:
            return model


def prepared_around(module: nn.Module) -> tuple[nn.Module, str]:
    """The prepared model that `module` is a part of, and its name there. Any other module is a whole of its own."""
    scope = vars(module).get("forward")
    if not isinstance(scope, Scope) or not isinstance(scope.owner, Simulation):
        return module, ""
    return scope.owner.root, scope.name


def _use_torchs_own_ops(root: nn.Module) -> None:
    """Switches off the hub kernels of Hugging Face models.

    Those models swap a module's `forward` for such a kernel at every `train()` and `eval()`. That would hide the
    module's ops and drop its scope, and the exported file has no such kernels.
    """
    for module in root.modules():
        if isinstance(getattr(type(module), "use_kernels", None), property) and module.use_kernels:
            module.use_kernels = False  # type: ignore[assignment]


def attach(root: nn.Module, plan: Plan) -> Simulation:
    """Makes `root` run with fake quantization as the plan says, and adds the quantization state to its state dict."""
    _use_torchs_own_ops(root)
    with torch.inference_mode(False):
        for pretrained in (module for module in root.modules() if hasattr(type(module), "save_pretrained")):
            own_memory(pretrained)
        adapters = MergedAdapters(root, plan.merged_adapters)
        simulation = Simulation(root, plan)
        simulation.attach()
        simulation.remove_on_detach(adapters)
    stored_state.keep_in_state_dict(simulation)
    saved_folders.keep_beside_adapters(simulation)
    return simulation


def _require_preparable(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"prepare takes a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise ConfigError("A TorchScript module hides its ops. Prepare the Python model that it was made from.")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise ConfigError("nn.DataParallel loses what its replicas observe. Use DistributedDataParallel.")


def _default_mapping(modules: dict[str, nn.Module]) -> QConfigMapping:
    """The default mapping. It honours `module.qconfig = None`, which keeps a part in float in torch's eager mode."""
    mapping = QConfigMapping()
    for name, module in modules.items():
        if name and vars(module).get("qconfig", True) is None:
            mapping.set_module_name(name, None)
    return mapping


def prepare[Model: nn.Module](
    model: Model,
    mapping: Any = None,
    example_inputs: Any = None,
    *,
    example_kwargs: Any = None,
    runtime: str = DEFAULT_RUNTIME,
    target: str | None = None,
    modules: Sequence[str] = ("",),
) -> Model:
    """Makes a model simulate its quantized form, so that it can be trained or calibrated for it.

    The model is run on the examples to find its ops, and the side effects of that are undone. It keeps its class,
    modules and parameters. Fake quantization and the observers start switched on, and the ranges move after each
    `optimizer.step()`. Preparing again with the same plan keeps the ranges.

    Args:
        model: The float model. It is changed in place, and returned.
        mapping: A `QConfigMapping` or a single `QConfig`, ours or torch.ao's. The default is int8.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords. A list of tuples or dicts gives several
            examples, to reach several branches.
        example_kwargs: Keyword arguments for the example, or a list with those of each example.
        runtime: The runtime that the file is for: `onnxruntime`, `openvino`, `inductor`, `litert` or `executorch`. The
            model simulates what that one computes.
        target: The CPUs to export for. `x86` limits weights to ±63, which every CPU computes exactly. `vnni` and `arm`
            allow ±127. The default is `x86`, and `arm` for LiteRT and ExecuTorch, which need no such limit.
        modules: The names of the submodules to quantize. By default, the whole model.

    Example:
        >>> import qat, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
        >>> mapping = qat.QConfigMapping().set_module_name("2", None)  # The last layer stays in float.
        >>> model = qat.prepare(model, mapping, example_inputs=(torch.randn(4, 8),))
    """
    _require_preparable(model)
    target = target_for(runtime, target)
    root = unwrapped(model)
    mapping = _default_mapping(modules_under(root, tuple(modules))) if mapping is None else as_mapping(mapping)
    examples = as_examples(example_inputs, example_kwargs)
    for name in modules:
        require_module("The module to prepare", name, dict(root.named_modules()))
    chosen = modules_under(root, tuple(modules))
    earlier = simulations_in(root).get("")
    for name, module in chosen.items():
        scope = vars(module).get("forward")
        if isinstance(scope, Scope) and scope.owner is not earlier:
            raise ConfigError(
                f"The module {name!r} is part of another prepared model. Prepare one of the two, "
                "or call qat.unprepare on the other first."
            )

    stored = stored_state.save(earlier) if earlier else None
    if earlier:
        earlier.detach()
    plan = earlier.plan if earlier else None
    try:
        _use_torchs_own_ops(root)
        with garbage_collector_paused():
            adapters = MergedAdapters(root, merged := lora_layers(chosen))
            try:
                graph = trace(root, chosen, examples)
            finally:
                adapters.remove()
            if idle := [name for name in modules if not any(covers(name, c.module) for c in graph.calls.values())]:
                raise ConfigError(f"The model's forward never calls {idle[0]!r}. Give an example that reaches it.")
            plan = replace(make_plan(graph, chosen, mapping, runtime, target, tuple(modules)), merged_adapters=merged)
    finally:
        # If planning failed, this attaches the earlier plan again.
        if plan is not None:
            simulation = attach(root, plan)
            if earlier and stored and _same_numbers(plan, earlier.plan):
                stored_state.load(simulation, stored)
            if earlier:
                simulation.original, simulation.samples = earlier.original, earlier.samples
    return model


def unprepare[Model: nn.Module](model: Model) -> Model:
    """Turns a prepared model back into the plain float model, with the weights that it has now.

    The plan, the ranges and what calibration found are gone afterwards, so save its state dict first to keep them.

    Args:
        model: A prepared model, or a module that holds one. It is changed in place, and returned.

    Example:
        >>> import qat, torch
        >>> model = qat.prepare(torch.nn.Linear(8, 2), example_inputs=torch.randn(4, 8))
        >>> list(qat.unprepare(model).state_dict())
        ['weight', 'bias']
    """
    for simulation in simulations_in(model).values() or [simulation_of(model)]:
        simulation.detach()
    return model


def _same_numbers(plan: Plan, other: Plan) -> bool:
    """Whether the two plans quantize alike, so that the ranges of one are valid for the other."""
    return plan.roots == other.roots and list(plan.quantization().items()) == list(other.quantization().items())


def set_phase[Model: nn.Module](
    model: Model,
    *,
    observe: bool | None = None,
    fake_quant: bool | None = None,
    freeze_bn: bool | None = None,
    scope: str = "",
) -> Model:
    """Switches the observers, fake quantization or BN freezing. Call it on every rank.

    A switch that is None stays as it is.

    Args:
        model: A prepared model. It is changed in place, and returned.
        observe: Whether the observers update the ranges. Eval mode never observes.
        fake_quant: Whether weights and activations are rounded.
        freeze_bn: Whether BN statistics are frozen, which folds BN into its layer.
        scope: The name of the module to switch, with its children. By default, the whole model.

    Example:
        >>> import qat, torch
        >>> model = qat.prepare(torch.nn.Linear(8, 2), example_inputs=torch.randn(4, 8))
        >>> model = qat.calibrate(model, [torch.randn(32, 8)])
        >>> model = qat.set_phase(model, observe=False, freeze_bn=True)
    """
    simulation = simulation_of(model)
    require_module("The scope", scope, dict(simulation.root.named_modules()))
    simulation.switch(scope, observe=observe, fake_quant=fake_quant, freeze_bn=freeze_bn)
    return model
