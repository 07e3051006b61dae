"""Whether a launcher has started this process as one rank of several, and how many cores it may use."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import joblib
import torch

from qat.cli.process import LAUNCHED
from qat.support.errors import ConfigError

#: SLURM numbers a batch script's own step and an interactive one from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Cluster:
    """The ranks that a launcher has already started, and this process's place among them."""

    launcher: Literal["torchrun", "slurm", "qat"]
    rank: int
    per_node: int
    nodes: int

    @property
    def size(self) -> int:
        return self.per_node * self.nodes


def detect_cluster() -> Cluster | None:
    env = os.environ
    if LAUNCHED in env or torch.distributed.is_torchelastic_launched():
        per_node = int(env["LOCAL_WORLD_SIZE"])
        nodes = int(env["WORLD_SIZE"]) // per_node
        return Cluster("qat" if LAUNCHED in env else "torchrun", int(env["RANK"]), per_node, nodes)
    return _slurm_tasks()


def _is_slurm_shell() -> bool:
    """A batch script and a shell in an allocation have a task's variables, though no other task runs this command."""
    env = os.environ
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    if "SLURM_PTY_PORT" in env:
        return True
    if step is None:
        return env.get("ENVIRONMENT") == "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "sh", "zsh", "interactive")
    return not (step.isdigit() and int(step) < _FIRST_SPECIAL_STEP)


def _slurm_tasks() -> Cluster | None:
    """Detects ranks started by srun. Lightning mistakes a batch script for a task, and a `salloc` task for a shell."""
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    if tasks == 1 or "SLURM_PROCID" not in env:
        return None
    rank, nodes = int(env["SLURM_PROCID"]), int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
    if _is_slurm_shell():
        if rank > 0:
            raise ConfigError("srun was started from a shell of `srun --pty`. Run `unset SLURM_PTY_PORT` there first.")
        return None
    # "4(x2)" stands for four on each of two nodes, and "5,3" for an uneven spread.
    if tasks % nodes or "," in env.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise ConfigError(f"SLURM has spread {tasks} tasks unevenly over {nodes} nodes. Use --ntasks-per-node.")
    return Cluster("slurm", rank, tasks // nodes, nodes)


def local_ranks(settings: dict[str, Any]) -> int:
    devices = settings.get("devices", 1)
    if isinstance(devices, list):
        return len(devices)
    if devices in ("auto", -1):
        return max(torch.cuda.device_count(), 1) if settings.get("accelerator") != "cpu" else 1
    if not isinstance(devices, int) or devices < 1:
        raise ConfigError(f"trainer.devices={devices!r} is not allowed. Use a count from 1, a list of GPUs, or auto.")
    return devices


def usable_cores() -> int:
    """The number of cores that the affinity mask and a container's CPU quota allow."""
    return joblib.cpu_count()


def limit_threads(cluster: Cluster | None) -> None:
    """torch starts a thread for each of the host's cores, however few of them this process may use."""
    if "OMP_NUM_THREADS" not in os.environ:
        # srun gives each task cores of its own.
        sharing = cluster.per_node if cluster and cluster.launcher != "slurm" else 1
        torch.set_num_threads(min(torch.get_num_threads(), max(usable_cores() // sharing, 1)))
