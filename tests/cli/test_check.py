"""The check through the commands."""

import re

import onnx
import pytest
from commands import error_of, report_in
from onnx import numpy_helper

from qat.cli.main import main

pytestmark = pytest.mark.slow
SMALL = ["model.width=8", "logger=csv", "export.runtimes=[onnxruntime]"]


def test_a_ruined_run_fails_against_its_start_and_the_command_that_it_names_accepts_it(capsys):
    main(["train", *SMALL[:2], "qconfig=float", "trainer.max_epochs=4", "run_dir=float"])
    ruinous = ["optimizer.lr=3", "trainer.max_epochs=1", "trainer.limit_train_batches=4"]
    message = error_of("train", *SMALL, *ruinous, "init_from=float/checkpoints/best.ckpt", "run_dir=ruined")
    assert re.search(r"val/accuracy is 0\.\d+ in int8 and 0\.[89]\d* before quantization", message)
    assert re.search(r"original +float +simulated +int8", capsys.readouterr().out)

    assert "before quantization" in error_of("convert", "run_dir=ruined")
    main(["convert", "run_dir=ruined", "export." + re.search(r"(max_drop=[\d.]+) would accept", message)[1]])
    assert report_in(".")["metrics"]["original"]["val/accuracy"] > 0.8


def test_evaluate_names_the_layer_in_which_a_file_is_damaged():
    main(["train", *SMALL, "trainer.max_epochs=2", "run_dir=run"])
    file = onnx.load("run/export/model.onnx")
    weight = [node for node in file.graph.node if node.op_type == "Gemm"][-1].input[1]
    name = next(node for node in file.graph.node if weight in node.output).input[1]
    scales = next(tensor for tensor in file.graph.initializer if tensor.name == name)
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * 1.002, name))
    onnx.save(file, "damaged.onnx")
    main(["evaluate", "run_dir=run", "file=run/export/model.onnx"])
    assert "differ from that model's at head:linear" in error_of("evaluate", "run_dir=run", "file=damaged.onnx")


def test_a_run_without_validation_is_exported_unless_it_has_a_limit_on_the_metric():
    quick = ["train", *SMALL, "trainer.max_epochs=2", "trainer.limit_val_batches=0"]
    assert "needs a task metric" in error_of(*quick, "export.max_drop=0.1")
    main([*quick, "run_dir=run"])
    assert "Nothing has judged" in report_in("run/export")["notes"][-1]
