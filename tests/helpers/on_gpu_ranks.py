"""Scenarios that test_cuda.py runs under torchrun, with all ranks on one GPU. The first argument is the backend."""

import os
import sys
import traceback
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from nets import Lit, loader, trainer
from on_two_ranks import Sharded

import qat
from qat.support.distributed import many_ranks

GPU = torch.device("cuda", 0)


def fit(name, kind=Lit, calibration_steps=3, **options):
    torch.manual_seed(0)
    quantizing = qat.QuantizationAwareTraining(quantize_at=1, freeze_bn_at=2, calibration_steps=calibration_steps)
    callbacks = quantizing, qat.Int8Export(name), qat.Resumable(), ModelCheckpoint(name, "last")
    trainer(*callbacks, max_epochs=3, **options).fit(module := kind(), loader(64), loader(17))
    return module


def ddp():
    fit("ddp", accelerator="gpu", devices=1, strategy="ddp")
    return dist.get_backend()


def collectives():
    """One rank skips qat's collectives. Here it makes them, so NCCL gets to refuse a tensor's device or dtype."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("qat.") and vars(module).get("many_ranks") is many_ranks:
                patches.enter_context(mock.patch.object(module, "many_ranks", lambda: True))
        reduce = patches.enter_context(mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce))
        fit("collectives", accelerator="gpu", devices=1, strategy="ddp", sync_batchnorm=True)
    return reduce.call_count


def fsdp2():
    sharding = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1, save_distributed_checkpoint=False)
    fit("fsdp2", Sharded, calibration_steps=0, accelerator="gpu", devices=1, strategy=sharding)
    fit("unsharded", calibration_steps=0, accelerator="gpu", devices=1)


def shared_gpu():
    fit("cpu", devices=2, strategy="ddp", sync_batchnorm=True)
    sharing = DDPStrategy(parallel_devices=[GPU, GPU], process_group_backend="gloo")
    module = fit("gpu", accelerator="cuda", devices=1, strategy=sharing, sync_batchnorm=True)
    return {key: value.cpu() for key, value in module.state_dict().items()}


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    if sys.argv[1] == "gloo":  # Lightning starts NCCL itself.
        dist.init_process_group("gloo")
    try:
        torch.save([globals()[name]() for name in sys.argv[2:]], f"rank{os.environ['RANK']}.pt")
    except Exception:
        traceback.print_exc()
        os._exit(1)
    dist.barrier()
    os._exit(0)
