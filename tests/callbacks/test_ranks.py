"""Two real processes, on gloo."""

import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from nets import HELPERS, Lit, images, loader, relative_error, same_state, trainer

import qat
from qat.cli.run.ranks import free_port

pytestmark = pytest.mark.slow


def run_rank(scenarios, env):
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(f"rank{env['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    gc.set_threshold(100_000)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = ["on_two_ranks.py", *scenarios]
    runpy.run_path(str(HELPERS / "on_two_ranks.py"), run_name="__main__")


def on_two_ranks(*scenarios):
    """Each scenario's results on rank 0 and rank 1. The ranks fork from a process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qat.callbacks.export", "qat.exporting.onnx.writer", "torch.distributed.fsdp"])
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_RANK": "0"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "test"}  # As torchrun sets them.
    jobs = [context.Process(target=run_rank, args=(scenarios, {**env, "RANK": n, "LOCAL_RANK": n})) for n in "01"]
    try:
        for job in jobs:
            job.start()
        for job in jobs:
            job.join(300)
            assert job.exitcode == 0, "".join(Path(f"rank{rank}.log").read_text()[-4000:] for rank in "01")
    finally:
        for job in jobs:
            job.kill()
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(2)]
    return [[results[name] for results in ranks] for name in scenarios]


def test_the_plain_api_under_bare_ddp():
    ddp, branch, synced = on_two_ranks("bare_ddp", "one_sided_branch", "sync_batch_norm")
    low, high = (float(bound) for bound in images().aminmax())
    for rank in ddp:
        assert rank["calibrated"]["0:conv2d input"] == pytest.approx((10 * low, 10 * high))
        assert rank["trained"]["0:conv2d input"] == pytest.approx((20 * low, 20 * high))
        assert rank["collectives"] == 3
    assert same_state(ddp[0]["state"], ddp[1]["state"])

    assert branch[0] == branch[1]
    assert branch[1]["a:linear input"] == pytest.approx((low, high))

    for ours, one_process in synced:
        torch.testing.assert_close(ours, one_process, rtol=1e-3, atol=1e-4)


def test_ranks_agree_on_what_calibration_finds_and_on_learned_ranges():
    scenarios = "calibration_and_learned_ranges", "distilled_with_few_bits", "rare_peaks_and_a_rank_without_data"
    (first, second), distilled, uneven_ranks = on_two_ranks(*scenarios)
    assert same_state(*uneven_ranks)
    assert uneven_ranks[0]["_qat.nudges"].any()
    assert all(map(same_state, first, second))
    assert first[0]["_qat.adjustments"][1:].any()
    assert not torch.equal(first[0]["_qat.ranges"], first[1]["_qat.ranges"])
    assert same_state(*distilled)
    assert distilled[0]["_qat.adjustments"].any()


def test_lightning_ddp_with_sync_batch_norm_and_a_failing_export():
    (first, second), failures = on_two_ranks("lightning_ddp", "slow_then_failing_export")
    assert same_state(first["state"], second["state"])
    data = loader(17).dataset.tensors[0]
    assert sorted(first["seen"] + second["seen"]) == sorted(data[:, 0, 0, 0].tolist())
    assert first["report"] == second["report"]
    assert first["report"]["metrics"]["int8"]["count"] == 17
    assert first["report"]["metrics"]["int8"]["mean"] == pytest.approx(float(data.mean()), abs=1e-6)
    whole_set = float(F.cross_entropy(qat.load("ddp/model.onnx")(data), loader(17).dataset.tensors[1]))
    assert first["report"]["metrics"]["int8"]["val_loss"] == pytest.approx(whole_set, rel=1e-5)
    assert first["report"]["ops"]["int8"]["QLinearConv"] == 2
    for rank in (first, second):
        torch.testing.assert_close(rank["first"], 0.1 * loader(33).dataset.tensors[0][:16].mean((0, 2, 3)))
    assert all("the disk is gone" in message for message in failures)


def test_every_rank_makes_the_same_calls_in_a_group_that_is_bound_to_a_device(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100000")
    ((first, second),) = on_two_ranks("group_calls")
    for strategy in ("ddp", "fsdp2"):
        run, report = first[strategy], first[strategy]["report"]
        assert run == second[strategy]
        assert len(run["collectives"]) > 50
        assert not any(by_qat for _, by_qat in run["groups"]), "a group of ours would need a network of its own"
        assert run["defaults"] == {True}
        assert (report["validation"]["samples"], report["validation"]["checked_samples"]) == (17, 10)
        assert report["validation"]["metrics"]["float"]["count"] == 17
        assert [report["metrics"]["int8"][name] for name in ("count", "first_rank")] == [10, 7]
        assert any("10 of the 17" in note for note in report["notes"])
    assert first["ddp"]["report"]["calibration"] == {"batches": 3, "note": None}
    assert any("not calibrated: FSDP2" in note for note in first["fsdp2"]["report"]["notes"])


def test_ties_loader_settings_and_a_best_checkpoint_that_was_only_named():
    ties, batches, refusals = on_two_ranks("a_tie_on_one_rank", "loader_settings", "an_inherited_best_checkpoint")
    assert ties == [2, 2]
    for rank in batches:
        for name in ("own shards", "own sampler", "overfit"):
            ours, lightnings = rank[name]
            assert ours == lightnings, name
        ours, lightnings = ([(epoch, len(batch)) for epoch, batch in trained] for trained, _ in rank["growing"])
        assert ours == lightnings == [(0, 2)] * 4 + [(1, 4)] * 2
    assert batches[1]["own shards"][0][1] == list(range(8, 16))
    assert all("could run code" in message for message in refusals)
    assert not list(Path().glob("exploited*"))


def test_spawned_ranks_hand_back_the_quantization_or_are_refused():
    with pytest.raises(Exception, match=r"Call qat\.prepare"):
        trainer(qat.QuantizationAwareTraining(), devices=2, strategy="ddp_spawn").fit(Lit(), loader())
    module, saving = qat.prepare(Lit(), None, images()), ModelCheckpoint(".", "last")
    callbacks = qat.QuantizationAwareTraining(), qat.Int8Export(), qat.Resumable(), saving
    trainer(*callbacks, devices=2, strategy="ddp_spawn").fit(module, loader(), loader())
    restored = qat.restore(Lit(), "last.ckpt").eval()
    assert torch.equal(module.eval()(images()), restored(images()))
    assert relative_error(qat.load("export/model.onnx")(images()), restored(images())) < 0.02


def test_fsdp2_trains_like_ddp_resumes_and_exports():
    _, refusals = on_two_ranks("fsdp2", "tensor_parallel")
    models = {name: qat.restore(Lit(), f"{name}/last.ckpt").eval() for name in ("reference", "unbroken", "resumed")}
    assert same_state(models["unbroken"].state_dict(), models["resumed"].state_dict())
    assert relative_error(models["unbroken"](images()), models["reference"](images())) < 0.02
    for name in ("unbroken", "resumed"):
        assert relative_error(qat.load(f"{name}/model.onnx")(images()), models[name](images())) < 0.005
    assert Path("shards/model.onnx").exists()
    assert all("ModelParallelStrategy is not supported" in message for message in refusals)
