"""Other libraries' private names stay in the files that docs/architecture.md lists, and still exist."""

import ast
import functools
import graphlib
import importlib
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks, loggers, strategies
from nets import Lit, loader, trainer
from torch import nn

import qat

SOURCE = Path(qat.__file__).parent
#: They start with an underscore, and are documented.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit", "_getframe", "_target_"}


def listed_places():
    page = (SOURCE.parent / "docs/architecture.md").read_text("utf-8")
    table = page[page.index("| file | library |") : page.index("These change another")]
    return tuple(re.findall(r"^\| `([\w/.]+)`", table, re.MULTILINE))


@functools.cache
def trees():
    return {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("qat"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            names = [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            names = [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
        else:
            continue
        yield from (name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name) and name not in PUBLIC)


def test_private_names_appear_only_in_the_listed_files():
    found = {path: sorted(set(private_names(tree))) for path, tree in trees().items()}
    using = {path: names for path, names in found.items() if names}
    assert {path: names for path, names in using.items() if not path.startswith(listed_places())} == {}
    assert all(any(path.startswith(place) for path in using) for place in listed_places())


def test_no_module_imports_itself_in_a_circle():
    modules = {"qat." + path.removesuffix(".py").replace("/", "."): tree for path, tree in trees().items()}
    imports = {
        name: {
            each
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for each in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if each in modules
        }
        for name, tree in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


@functools.cache
def owners():
    """Live objects, since most private attributes are set in constructors."""
    seen = {}

    class Looking(L.Callback):
        def on_validation_end(self, fitting, module):
            seen.update(results=fitting._results, logged=next(iter(fitting._results.values())))
            seen.update(fetcher=fitting.fit_loop._data_fetcher)

    fitting = trainer(Looking(), max_epochs=1)
    fitting.fit(module := Lit(), loader(), loader())
    linear = nn.Linear(1, 1)
    return {
        **seen,
        "trainer": fitting,
        "lightning_module": module,
        "module": linear,
        "tensor": linear.weight,
        "state_dict": linear.state_dict(),
        "compiled_module": torch.compile(linear, backend="eager"),
        "compiled_function": torch.compile(lambda x: x, backend="eager"),
        "program": torch.export.export(linear, (torch.ones(1),)),
        "ddp": strategies.DDPStrategy(),
        "fsdp2": strategies.ModelParallelStrategy(),
        "averaging": callbacks.WeightAveraging(),
        "early_stopping": callbacks.EarlyStopping("loss"),
        "wandb": loggers.WandbLogger(offline=True),
    }


#: A live object's name or a module's, a colon, and the attributes under it.
NEEDED = """
module: _parameters _buffers _modules _forward_hooks _forward_pre_hooks _apply _compiled_call_impl
module: _register_load_state_dict_pre_hook
tensor: _version _is_view
state_dict: _metadata
compiled_module: _orig_mod
compiled_function: _torchdynamo_orig_callable
program: _guards_code
torch: _C._nn _C._current_graph_task_id _C._len_torch_dispatch_stack _check _pack_padded_sequence _pad_packed_sequence
torch: _C._are_functorch_transforms_active ops.aten._assert_async ops.aten._assert_scalar
torch.utils._python_dispatch: TorchDispatchMode
torch.fx.experimental.symbolic_shapes: ShapeEnv.evaluate_sym_node ShapeEnv.replace
torch: _int_mm ops.aten._assert_tensor_metadata nn.modules.batchnorm._BatchNorm
torch: nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
torch.utils.checkpoint: _CheckpointFrame CheckpointFunction.forward
torch._inductor: compile list_options
torch._inductor.config: freezing
torch._dynamo.config: capture_scalar_outputs
torch._subclasses: FakeTensorMode
torch._prims_common: is_contiguous_or_false
torch._higher_order_ops.scan: scan
torch.ao.quantization.fx._decomposed: quantize_per_tensor dequantize_per_channel
trainer: _accelerator_connector.use_distributed_sampler _data_connector.attach_data _logger_connector
trainer: _signal_connector.received_sigterm validate_loop._data_source test_loop._data_source
trainer: fit_loop._data_source.dataloader fit_loop.epoch_loop.val_loop._data_source
fetcher: iterator batches combined_loader._state_dicts
trainer: fit_loop._data_fetcher fit_loop.epoch_loop.batch_progress.current.processed
lightning_module: _on_before_batch_transfer _metric_attributes _device
results: _forked_name
lightning.pytorch.trainer.connectors.logger_connector.logger_connector: _LoggerConnector.metrics
logged: is_tensor cumulated_batch_size meta.sync.should meta.is_sum_reduction meta.is_max_reduction
ddp: _start_method _layer_sync setup_distributed
fsdp2: _setup_distributed
averaging: _average_model
early_stopping: _should_skip_check
wandb: _wandb_init _experiment
transformers: GenerationMixin._get_logits_processor
lightning.fabric.utilities.load: _load_distributed_checkpoint
"""


@pytest.mark.parametrize("line", NEEDED.strip().splitlines(), ids=lambda line: line.partition(":")[0])
def test_each_private_name_still_exists(line):
    owner, _, paths = line.partition(": ")
    start = owners()[owner] if owner in owners() else importlib.import_module(owner)
    for path in paths.split():
        try:
            functools.reduce(getattr, path.split("."), start)
        except AttributeError as error:
            pytest.fail(f"{owner} no longer has {path} ({error}). See docs/architecture.md for the file that needs it.")
