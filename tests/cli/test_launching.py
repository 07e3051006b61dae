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
from commands import config_in, error_of
from nets import HELPERS
from wandb_log import records

from qat.cli.build.cluster import Cluster, detect_cluster, limit_threads
from qat.cli.main import main
from qat.cli.run.ranks import free_port

pytestmark = pytest.mark.slow

QAT = Path(sys.executable).with_name("qat")
LAUNCH = Path(__file__).parents[2] / "launch.sh"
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
        "SLURM_STEP_ID": "0",  # As under `srun -n 2`, nothing says how many tasks a node has.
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
    assert [config_in(folder)["trainer"][key] for key in ("devices", "num_nodes")] == [1, 2]


ALLOCATION = {"SLURM_NTASKS": "8", "SLURM_NNODES": "1", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}


@pytest.mark.parametrize(
    "shell",
    [
        {"SLURM_JOB_NAME": "bash", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4000"},
        {"SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": "4294967290"},
        {"ENVIRONMENT": "BATCH"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=["srun --pty", "salloc", "sbatch", "srun -n 1"],
)
def test_a_shell_in_an_allocation_waits_for_no_other_task(shell):
    os.environ.update(ALLOCATION, **shell)
    assert detect_cluster() is None
    main(["train", *SHORT[:-1], "export=none", "logger=csv", "run_dir=a"])
    assert end_state("a")["step"] == 6


def test_what_slurm_cannot_run_is_refused_at_once():
    os.environ.update(ALLOCATION, SLURM_STEP_ID="0", SLURM_JOB_NAME="interactive")
    assert "slurm has started 8 ranks" in error_of("train", "trainer.devices=2")
    os.environ.update(SLURM_NNODES="2", SLURM_STEP_TASKS_PER_NODE="5,3")
    assert "unevenly" in error_of("train")


def test_submitit_does_not_hide_the_gpus_in_silence(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "gpus_per_node" in error_of("train", "-m", "hydra/launcher=submitit_local", "seed=1,2")


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs an affinity mask")
@pytest.mark.parametrize("cluster", [None, Cluster("qat", 0, 2, 1)])
def test_ranks_share_only_the_usable_cores(cluster, monkeypatch):
    chosen, usable = [], len(os.sched_getaffinity(0))
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 256)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    limit_threads(cluster)
    assert 1 <= chosen[0] <= max(usable // (2 if cluster else 1), 1)


OWN_DATA = """
import os, time
from pathlib import Path
import lightning, nets, torch
from torch.utils.data import DataLoader, DistributedSampler

class Data(lightning.LightningDataModule):
    def note(self, event):
        with open(f"events{self.trainer.global_rank}", "a") as events:
            print(event, self.trainer.world_size, file=events)

    def prepare_data(self):
        self.note("prepare_data")

    def setup(self, stage):
        self.note("setup")
        torch.distributed.barrier()  # Ranks that set up one after the other would wait here for ever.
        self.num_classes = 4
        self.parts = torch.utils.data.random_split(nets.loader(64).dataset, [48, 16])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16 // self.trainer.world_size, sampler=DistributedSampler(self.parts[0]))

    def val_dataloader(self):
        return DataLoader(self.parts[1], 8, sampler=DistributedSampler(self.parts[1], shuffle=False))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].double().mul(2).float(), batch[1]

def told(num_classes):
    return nets.Net()
"""


@pytest.mark.parametrize("model", ["nets.Net", "own_data.told"])
def test_a_data_module_is_used_as_lightning_would_use_it(model):
    Path("own_data.py").write_text(OWN_DATA)
    own = ["model=custom", f"model._target_={model}", "data=custom", "data._target_=own_data.Data", "seed=3"]
    settings = [each for each in SHORT if not each.startswith("model.")]
    finish(
        start(QAT, "train", *own, *settings, "trainer.devices=2", "logger=csv", "run_dir=a", PYTHONPATH=str(HELPERS))
    )
    assert [Path(f"events{rank}").read_text() for rank in "01"] == ["prepare_data 2\nsetup 2\n", "setup 2\n"]
    main(["convert", "run_dir=a"])
    trained, converted = (
        json.loads(Path(folder, "report.json").read_text())["metrics"] for folder in ("a/export", ".")
    )
    assert converted["int8"] == pytest.approx(trained["int8"], rel=1e-5)


def test_a_sweep_on_two_ranks_gives_two_runs():
    finish(
        start(
            QAT,
            "train",
            "-m",
            *SHORT[:-1],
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
    settings = [*SHORT[:-1], "export=none", "logger=csv", "seed=1,2", "run_dir=sweep"]
    finish(start(QAT, "train", "-m", "hydra/launcher=submitit_local", *settings))
    assert not torch.equal(*(end_state(f"sweep/{job}")["model.head.weight"] for job in "01"))


def test_fsdp2_by_name():
    finish(start(QAT, "train", *SHORT, "trainer.devices=2", "trainer.strategy=fsdp2", "logger=csv", "run_dir=a"))
    main(["convert", "run_dir=a"])
    converted, trained = (
        json.loads(Path(folder, "report.json").read_text())["metrics"] for folder in (".", "a/export")
    )
    assert all(converted[variant] == pytest.approx(trained[variant], rel=1e-5) for variant in converted)


def test_killed_runs_resume_exactly_and_on_another_number_of_ranks():
    settings = ["trainer=cpu", "trainer.max_epochs=5", "model.width=8", "model.dropout=0.2", "trainer.devices=2"]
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
    assert 0 < end_state("broken")["step"] < 50
    subprocess.run(["cp", "-r", "broken", "alone"], check=True)

    finish(start(QAT, "train", "run_dir=broken", "resume=true"))
    finish(start(QAT, "train", *settings, "run_dir=unbroken"))
    torch.testing.assert_close(end_state("broken"), end_state("unbroken"), rtol=0, atol=0)
    main(["train", "run_dir=alone", "resume=true", "trainer.devices=1"])
    assert end_state("alone")["step"] == 50
