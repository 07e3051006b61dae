"""The whole path on a second device: the stand-in accelerator of stand_in.py."""

import subprocess
import sys

import pytest
import torch
from nets import HELPERS, images, relative_error, same_state

import qat

pytestmark = pytest.mark.slow


def on_stand_in(*scenarios):
    script = HELPERS / "on_stand_in.py"
    done = subprocess.run([sys.executable, script, *scenarios], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
    return torch.load("results.pt").values()


def test_the_callbacks_prepare_calibrate_train_save_resume_and_export_on_a_device():
    (total, reads, refusal), run, few_bits = on_stand_in(
        "refuses_and_counts", "whole_path", "few_bits_and_distillation"
    )
    assert (total, reads) == (6, 1)
    assert "same device" in refusal

    assert run["calibration"] == {"batches": 3, "note": None}
    assert [step for step, reads in enumerate(run["reads"]) if reads] == [4], "only calibration waits for the device"
    assert same_state(run["unbroken"], run["resumed"])
    assert run["validated_on"] == {"standin"}
    assert relative_error(qat.load("export/model.onnx")(images()), run["simulated"]) < 0.01
    for report in (run["report"], few_bits):
        scores = {variant: metrics["val_loss"] for variant, metrics in report["metrics"].items() if metrics}
        assert abs(scores["int8"] - scores["simulated"]) < 1e-3
        assert scores["float"] != scores["simulated"]


def test_tensors_in_plain_attributes_go_to_the_cpu_in_the_export_and_stay_put_in_the_model():
    (((on_cpu, _), (on_device, place)),) = on_stand_in("plain_api")
    assert place == "standin"
    assert relative_error(on_device, on_cpu) < 1e-4
    assert relative_error(qat.load("standin.onnx")(images()), on_device) < 0.01
