import functools
import gc
import os
from pathlib import Path
from unittest import mock

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run in two processes.

import torch

import qat  # noqa: F401  (switches the libraries' telemetry off before any test imports them)

gc.set_threshold(100_000)  # Full collections would take a quarter of the time of imports and of tracing.


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that exhaustive.txt lists")


def pytest_collection_modifyitems(config, items):
    lines = Path(__file__).with_name("exhaustive.txt").read_text("utf-8").splitlines()
    listed = tuple(f"tests/{line}" for line in lines if line and not line.startswith("#"))
    if not config.option.exhaustive:
        for item in (item for item in items if item.nodeid.startswith(listed)):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))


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
    """torch builds the same two tables of ops for every export, and full collections walk all that was imported."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    from qat.exporting.check import latency

    gc.freeze()
    table = mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
    composites = mock.patch.object(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops))
    with table, composites, mock.patch.object(latency, "_RUNS", 3):  # No test depends on a timing.
        yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def first_runtime_only(request, monkeypatch):
    """An export is checked in every installed runtime, but only the first gives the verdict that most tests read."""
    from qat.exporting.formats import Format

    def chosen(self, runtimes, planned_for="", usual=Format.chosen):
        return usual(self, runtimes, planned_for)[: None if runtimes else 1]

    if not request.node.get_closest_marker("every_runtime"):
        monkeypatch.setattr(Format, "chosen", chosen)
