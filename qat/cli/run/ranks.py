"""Starts the ranks of one machine.

Each gets the composed config. Lightning's own launcher would run Hydra again in each, which repeats a sweep and splits
the run's folder.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.multiprocessing

from qat.cli.build.cluster import Cluster
from qat.cli.process import LAUNCHED, heavy_imports
from qat.support.errors import QatError

#: After one rank fails, the others get this long to stop by themselves.
GRACE_SECONDS = 3.0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _exit_with_launcher() -> None:
    launcher: Any = multiprocessing.parent_process()
    launcher.join()  # It returns after a SIGKILL too.
    os._exit(1)


def _rank(rank: int, count: int, port: int, pickled: bytes) -> None:
    os.environ.update({LAUNCHED: "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": "0"})
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    # Data loaders would otherwise spawn their workers, as this process was spawned.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    with heavy_imports():
        work = pickle.loads(pickled)
    work()


def launch(count: int, work: Callable[[], None]) -> int:
    """Runs `work`, which is pickled, in `count` ranks. Returns the exit status of the first that fails."""
    ranks: Any = torch.multiprocessing.spawn(_rank, (count, free_port(), pickle.dumps(work)), count, join=False)

    def pass_on(*_: Any) -> None:
        for process in ranks.processes:
            process.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        while not ranks.join(grace_period=GRACE_SECONDS):
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        return error.exit_code if error.exit_code > 0 else 128 - error.exit_code
    finally:
        signal.signal(signal.SIGTERM, previous)
        for process in ranks.processes:
            process.kill()
    return 0


@contextmanager
def leaving_errors_to_rank_zero(cluster: Cluster | None) -> Iterator[None]:
    """Delays an error on the other ranks, so that only rank 0, which most likely has it too, prints it."""
    try:
        yield
    except QatError:
        if cluster is not None and cluster.rank > 0:
            time.sleep(GRACE_SECONDS + 2)
        raise
