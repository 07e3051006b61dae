"""Kills a two-rank run at random moments, resumes it each time, and compares the end with an unbroken run's.

Half of the kills wait for a save to be under way. The victim is the whole job, the launcher or one rank.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch


def start(folder: Path, epochs: int) -> subprocess.Popen[bytes]:
    settings = ["trainer.devices=2", "trainer.accelerator=cpu", f"trainer.max_epochs={epochs}", "model.dropout=0.1"]
    settings += ["checkpoint_every_n_steps=2", "schedule.quantize_at=2", "logger=csv", "export=none"]
    command = [sys.executable, "-m", "qat.cli", "train", f"run_dir={folder}", "resume=auto", *settings]
    with (folder.parent / f"{folder.name}.log").open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def read(folder: Path) -> dict:
    """Raises if a checkpoint is damaged."""
    loaded = {path.name: torch.load(path, weights_only=True) for path in folder.glob("checkpoints/*.ckpt")}
    return loaded.get("last.ckpt", {"global_step": 0})


def wait_for_change(job: subprocess.Popen[bytes], path: Path) -> None:
    def stamp() -> int | None:
        try:
            return path.stat().st_mtime_ns
        except FileNotFoundError:
            return None

    before = stamp()
    while job.poll() is None and stamp() in (before, None):
        time.sleep(0.0002)


def choose_kill(job: subprocess.Popen[bytes], chance: random.Random, in_save: bool) -> tuple[int, signal.Signals, str]:
    ranks = subprocess.run(["pgrep", "-P", str(job.pid)], capture_output=True, check=True).stdout.split()
    victims = {"job": -job.pid, "launcher": job.pid, "rank 0": int(ranks[0]), "rank 1": int(ranks[1])}
    victim, how = (chance.choice(list(victims)), chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
    if in_save:  # Anything gentler would let the save finish.
        victim, how = chance.choice(["job", "rank 0"]), signal.SIGKILL
    return victims[victim], how, f"{how.name} to the {victim}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, epochs = random.Random(options.seed), max(options.kills * 3 // 2, 5)
    with TemporaryDirectory() as root:
        unbroken, broken = Path(root, "unbroken"), Path(root, "broken")
        saves, step, torn = broken / "checkpoints", 0, 0
        for number in range(options.kills):
            job = start(broken, epochs)
            wait_for_change(job, saves / "last.ckpt")
            if job.poll() is not None:
                sys.exit(f"The run ended before kill {number}:\n{Path(root, 'broken.log').read_text()[-3000:]}")
            process, how, label = choose_kill(job, chance, in_save := number % 2 == 1)
            time.sleep(chance.uniform(0, 0.4))
            if in_save:
                wait_for_change(job, saves / ".last.ckpt.partial")
            os.kill(process, how)
            job.wait(timeout=60)
            time.sleep(0.3)  # Ranks whose launcher is gone take a moment to notice.
            earlier, step = step, read(broken)["global_step"]
            torn += (mid_save := any(saves.glob(".*.partial")))
            print(f"{number + 1:2}: {label}{', in mid-save' * mid_save}; the checkpoint is at step {step}", flush=True)
            if step <= earlier:
                sys.exit("A checkpoint was lost.")
        for folder in (broken, unbroken):
            if start(folder, epochs).wait():
                sys.exit(Path(root, f"{folder.name}.log").read_text()[-3000:])
        ends = [{**end["state_dict"], **end["qat"]["state"]} for end in (read(broken), read(unbroken))]
        torch.testing.assert_close(*ends, rtol=0, atol=0)
        print(f"{options.kills} kills, {torn} in mid-save: no checkpoint lost, weights and ranges bit-identical.")


if __name__ == "__main__":
    main()
