"""The real command with several processes: launchers, sweeps and kills."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from wandb_log import records

from qat.cli.main import main
from qat.cli.ranks import free_port

QAT = Path(sys.executable).with_name("qat")
LAUNCH = Path(__file__).parents[1] / "launch.sh"
SHORT = ["trainer=cpu", "trainer.max_epochs=2", "trainer.limit_train_batches=3", "model.width=8"]
SHORT += ["schedule.calibration_steps=2", "export.runtimes=onnxruntime"]


def start(*command, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env={**os.environ, **env}, start_new_session=True, **pipes)


def finish(*jobs):
    try:
        for job in jobs:
            output = job.communicate(timeout=300)[0]
            assert job.returncode == 0, output[-5000:]
    finally:
        for job in jobs:
            job.kill()


def end_state(folder):
    checkpoint = torch.load(Path(folder, "checkpoints/last.ckpt"), weights_only=True)
    return {**checkpoint["state_dict"], **checkpoint["qat"]["state"], "step": torch.tensor(checkpoint["global_step"])}


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_two_nodes_train_and_export_one_model(launcher):
    shared = {"QAT_VENV": sys.prefix, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    slurm = {
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
        "SLURM_LOCALID": "0",
        "SLURM_JOB_ID": "7",
        "SLURM_NTASKS_PER_NODE": "1",
    }
    nodes = [
        {"NNODES": "2", "NODE_RANK": node}
        if launcher == "torchrun"
        else {**slurm, "SLURM_PROCID": node, "SLURM_NODEID": node}
        for node in "01"
    ]
    finish(*[start(LAUNCH, *SHORT, **shared, **env) for env in nodes])
    (folder,) = Path("runs").iterdir()
    assert json.loads((folder / "export/report.json").read_text())["passed"]
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1
    checkpoint = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["callbacks"]["Resumable"]["global_batch"] == 128


def test_a_sweep_on_two_ranks_gives_two_runs():
    finish(
        start(
            QAT,
            "train",
            "-m",
            *SHORT,
            "export=none",
            "trainer.devices=2",
            "qconfig.modules.head.weight_bits=4,6",
            "run_dir=a b=c",
        )
    )
    folders = [Path("a b=c", job) for job in "01"]
    assert len({record.run.run_id for folder in folders for record in records(folder) if record.HasField("run")}) == 2
    assert not torch.equal(*(end_state(folder)["model.head.weight"] for folder in folders))


def test_submitits_local_executor():
    finish(
        start(QAT, "train", "-m", *SHORT, "hydra/launcher=submitit_local", "logger=csv", "seed=1,2", "run_dir=sweep")
    )
    assert len(list(Path("sweep").glob("*/export/model.onnx"))) == 2


def test_fsdp2_by_name():
    finish(start(QAT, "train", *SHORT, "trainer.devices=2", "trainer.strategy=fsdp2", "logger=csv", "run_dir=a"))
    main(["convert", "run_dir=a"])
    assert (
        json.loads(Path("report.json").read_text())["metrics"]
        == json.loads(Path("a/export/report.json").read_text())["metrics"]
    )


def test_killed_runs_resume_exactly_and_on_another_number_of_ranks():
    settings = ["trainer=cpu", "trainer.max_epochs=10", "model.width=8", "model.dropout=0.2", "trainer.devices=2"]
    settings += ["checkpoint_every_n_steps=3", "schedule.quantize_at=1", "logger=csv", "export=none"]
    last = Path("broken/checkpoints/last.ckpt")

    def stamp():
        return last.stat().st_mtime_ns if last.exists() else None

    for how, whole_group in ((signal.SIGKILL, False), (signal.SIGTERM, True)):
        before, job = stamp(), start(QAT, "train", *settings, "run_dir=broken", "resume=auto")
        while stamp() == before and job.poll() is None:
            time.sleep(0.01)
        os.kill(-job.pid if whole_group else job.pid, how)
        job.communicate(timeout=60)  # Returns only once the ranks have closed the pipe too.
        assert job.returncode != 0
    assert 0 < end_state("broken")["step"] < 100
    subprocess.run(["cp", "-r", "broken", "alone"], check=True)

    finish(start(QAT, "train", "run_dir=broken", "resume=true"))
    finish(start(QAT, "train", *settings, "run_dir=unbroken"))
    torch.testing.assert_close(end_state("broken"), end_state("unbroken"), rtol=0, atol=0)
    main(["train", "run_dir=alone", "resume=true", "trainer.devices=1"])
    assert end_state("alone")["step"] == 100
