"""A run's folder: claimed by one run at a time, and agreed on by all its ranks."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from qat.cli.config.schema import Config
from qat.cli.config.stored import CONFIG_FILE
from qat.support.errors import ConfigError
from qat.support.files import replacing

_LOCK = ".lock"
#: Marks a folder as a run's, and holds the id that the run has in W&B.
ID_FILE = ".run_id"
#: A run that was just killed may hold its lock for a moment longer.
_LOCK_WAIT_SECONDS = 3


def _new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count():
        folder = Path("runs", f"{stamp}_{attempt}" if attempt else stamp)
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def checkpoint_to_resume(folder: Path) -> Path | None:
    """A run that is killed between its first two saves has only `best.ckpt`."""
    candidates = (folder / "checkpoints" / name for name in ("last.ckpt", "best.ckpt"))
    return next((path for path in candidates if path.exists()), None)


def _require_free(folder: Path, resume: bool | str) -> None:
    is_run = (folder / ID_FILE).exists()
    if resume is True and not is_run:
        raise ConfigError(f"There is no run to resume in {folder}. Check run_dir, or use resume=auto to start one.")
    results = [*folder.glob("checkpoints/*.ckpt"), *folder.glob("export/model.*")]
    if not is_run and (results or (folder / CONFIG_FILE).exists()):
        raise ConfigError(f"{folder} holds files that a run would overwrite. Choose another run_dir.")
    if results and not resume:
        raise ConfigError(f"{folder} holds another run. Add resume=true to carry it on, or choose another run_dir.")
    if results and not (checkpoint_to_resume(folder) and (folder / CONFIG_FILE).exists()):
        lost = CONFIG_FILE if checkpoint_to_resume(folder) else "last.ckpt"
        raise ConfigError(
            f"The run in {folder} has lost its {lost}, and starting again would overwrite its results. "
            "Put that back, or choose another run_dir."
        )


@contextmanager
def claimed(config: Config) -> Iterator[Path]:
    with ExitStack() as held:
        try:
            folder = (Path(config.run_dir).expanduser() if config.run_dir else _new_folder()).resolve()
            _require_free(folder, config.resume)
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / _LOCK, timeout=_LOCK_WAIT_SECONDS))
            _require_free(folder, config.resume)  # A run may have ended there while we waited.
        except Timeout:
            raise ConfigError(f"A run is going on in {folder}. Stop it, or choose another run_dir.") from None
        except OSError as error:
            raise ConfigError(f"The run folder cannot be made ({error}). Choose another run_dir.") from None
        if not (config.resume and (folder / ID_FILE).exists()):
            with replacing(folder / ID_FILE) as scratch:
                scratch.write_text(os.urandom(6).hex())
        yield folder


def run_id(folder: Path) -> str:
    return (folder / ID_FILE).read_text()


def write_config(folder: Path, values: dict[str, Any]) -> None:
    with replacing(folder / CONFIG_FILE) as scratch:
        scratch.write_text(OmegaConf.to_yaml(values), "utf-8")


def agree(store: Any, rank: int, claim: Callable[[], Path]) -> Path:
    """Rank 0 claims the folder, and the others learn which it is, or why there is none."""
    key = f"qat/run_dir/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if rank == 0:
        try:
            store.set(key, json.dumps({"folder": str(claim())}))
        except ConfigError as error:
            store.set(key, json.dumps({"error": str(error)}))
    outcome = json.loads(store.get(key))
    if "error" in outcome:
        raise ConfigError(outcome["error"])
    return Path(outcome["folder"])
