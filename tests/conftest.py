import functools
import gc
import os
from unittest import mock

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run in two processes.

import torch

import qat  # noqa: F401  (switches the libraries' telemetry off before any test imports them)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True, scope="session")
def quicker_exports():
    """torch builds the same table of ONNX ops for every export, and full collections walk all that was imported."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    from qat.exporting.check import latency

    gc.freeze()
    table = mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
    with table, mock.patch.object(latency, "_RUNS", 3):  # No test depends on a timing.
        yield
