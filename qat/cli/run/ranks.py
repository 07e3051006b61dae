"""Who starts the ranks. Ours get the composed config, so Hydra runs once per job whatever the number of ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from qat.cli.config.job import Job
from qat.cli.run.cluster import LAUNCHED, usable_cores

#: After one rank fails, the others get this long to stop by themselves.
GRACE_SECONDS = 3.0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(count: int, job: Job) -> int:
    """Runs `count` ranks on this machine, and returns the exit status of the first that fails."""
    shared = {
        "OMP_NUM_THREADS": str(max(usable_cores() // count, 1)),
        **os.environ,
        **{LAUNCHED: "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODE_RANK": "0"},
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
    }
    children = []
    for rank in map(str, range(count)):
        env = {**shared, "RANK": rank, "LOCAL_RANK": rank}
        children.append(
            subprocess.Popen([sys.executable, "-P", "-m", "qat.cli.run.rank"], stdin=subprocess.PIPE, env=env)
        )

    def pass_on(*_: Any) -> None:
        for child in children:
            child.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        for child in children:
            assert child.stdin is not None
            child.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
            child.stdin.flush()
        return _wait(children)
    finally:
        signal.signal(signal.SIGTERM, previous)
        for child in children:
            child.kill()
            child.communicate()


def _wait(children: list[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [child.poll() for child in children]
        if failed := next(filter(None, statuses), 0):
            with suppress(subprocess.TimeoutExpired):
                children[0].wait(GRACE_SECONDS)
            return failed if failed > 0 else 128 - failed
        if None not in statuses:
            return 0
        time.sleep(0.05)


def receive_job() -> Job:
    """In a launched rank: reads the job, and from then on exits as soon as the launcher is gone."""
    job = Job(**json.loads(sys.stdin.buffer.readline()))

    def exit_with_launcher() -> None:
        os.read(0, 1)  # Returns when the pipe closes, which even SIGKILL does.
        os._exit(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    return job
