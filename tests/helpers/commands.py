"""Running the `qat` command in the test's own process."""

import json
from pathlib import Path

import pytest
import yaml

from qat.cli.main import main

SHORT = ["trainer.max_epochs=2", "trainer.limit_train_batches=3", "model.width=8", "logger=csv"]


def error_of(*argv):
    with pytest.raises(SystemExit) as stop:
        main(list(argv))
    return str(stop.value)


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


def config_in(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def contents(folder):
    """Every file's bytes, but for the logs."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path: path.read_bytes() for path in files if not path.name.endswith(".lock")}
