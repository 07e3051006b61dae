"""Nothing of anyone else's is replaced, and a model never lies beside another's report."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from nets import Lit, Net, calibrated, images, loader, trainer

import qat

QUICK = {"runtimes": "onnxruntime"}


def describes(report, model):
    return json.loads(Path(report).read_text())["sha256"] == hashlib.sha256(Path(model).read_bytes()).hexdigest()


def test_a_second_export_to_a_path_is_refused_while_the_first_is_at_work():
    first, second, refusals = calibrated(Net(), images()), calibrated(Net(), images()), []

    def meanwhile(model):
        model(images())
        with pytest.raises(qat.QatError, match="Another export is writing") as refusal:
            qat.export(second, "model.onnx", images(), **QUICK)
        refusals.append(refusal)
        return {}

    report = qat.export(first, "model.onnx", images(), evaluate=meanwhile, **QUICK)
    assert refusals
    assert report.sha256 == hashlib.sha256(Path("model.onnx").read_bytes()).hexdigest()
    assert os.listdir() == ["model.onnx"]


@pytest.mark.slow
def test_reports_go_with_their_model_and_each_format_has_its_own():
    def fit(*args, **options):
        trainer(qat.QuantizationAwareTraining(), qat.Int8Export(".", *args, **options), max_epochs=1).fit(
            Lit(), loader()
        )

    fit(**QUICK)
    fit("pt2", runtimes="torch")
    assert describes("report.json", "model.onnx")
    assert describes("model.report.json", "model.pt2")
    qat.export(calibrated(Net(), images()), "model.onnx", images(), **QUICK)
    assert sorted(os.listdir()) == ["model.onnx", "model.pt2", "model.report.html", "model.report.json"]


@pytest.mark.parametrize("name", ["report.json", "report.html", "failed_report.json"])
def test_someone_elses_report_stops_the_fit_before_its_first_step(name):
    Path(name).write_text('{"mine": true}')
    fitting = trainer(qat.QuantizationAwareTraining(), qat.Int8Export("."))
    with pytest.raises(qat.QatError, match=f"{name} is no report of an export"):
        fitting.fit(Lit(), loader())
    assert (fitting.global_step, os.listdir(), Path(name).read_text()) == (0, [name], '{"mine": true}')
