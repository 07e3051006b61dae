"""The export judges the model against where it started."""

import copy
import io
import re
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from nets import Wired, calibrated, same_state, snapshot, trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qat
from qat.config.directions import higher_is_better
from qat.config.limits import Limits

X, Y = (torch.tensor(each) for each in load_digits(return_X_y=True))
X = X.float() / 16
WRONG = Y.roll(1)


def fit(model, labels, steps, lr=0.01):
    optimizer = torch.optim.Adam(model.train().parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(X), labels).backward()
        optimizer.step()
    return model.eval()


def build():
    return nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10))


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    return fit(build(), Y, 80).state_dict()


@pytest.fixture
def model(weights):
    (model := build()).load_state_dict(weights)
    return model.eval()


def accuracy(model):
    return {"accuracy": (model(X).argmax(1) == Y).float().mean()}


def export(model, example=X[:8], **limits):
    return qat.export(model, "model.onnx", example, runtimes="onnxruntime", **limits)


def test_a_model_that_training_has_ruined_fails_against_its_start_and_can_be_accepted(model):
    start = float(accuracy(model)["accuracy"])
    fit(calibrated(model, X), WRONG, 30)
    with pytest.raises(qat.QatError, match=f"accuracy is 0.* in int8 and {start:.4g} before quantization") as error:
        export(model, evaluate=accuracy)
    metrics = error.value.report.metrics
    assert metrics["original"]["accuracy"] == start > 0.98
    assert metrics["float"]["accuracy"] == pytest.approx(metrics["int8"]["accuracy"], abs=0.03)
    assert not Path("model.onnx").exists()
    accepting = float(re.search(r"max_drop=([\d.]+) would accept", str(error.value))[1])
    assert export(model, evaluate=accuracy, max_drop=accepting).passed
    assert export(model, evaluate=accuracy, max_drop=None).passed


def test_the_start_is_the_last_float_step_and_untrained_weights_are_none():
    model = qat.set_phase(qat.prepare(build(), None, X[:8]), fake_quant=False)
    start = float(accuracy(fit(model, Y, 20))["accuracy"])
    fit(qat.set_phase(model, fake_quant=True), Y, 20)
    assert export(model, evaluate=accuracy).metrics["original"] == {"accuracy": start}
    from_scratch = fit(qat.prepare(build(), None, X[:8]), Y, 40)
    assert export(from_scratch, evaluate=accuracy).metrics["original"] == {}


def zeros_in_train_mode(model, weights):
    qat.prepare(model, None, X[:8]).train()(torch.zeros(8, 64))


def data_of_another_scale(model, weights):
    calibrated(model, X / 255)


def weights_loaded_afterwards(model, weights):
    model.load_state_dict(build().state_dict())
    calibrated(model, X).load_state_dict(weights)


@pytest.mark.parametrize("evaluate", [None, accuracy])
@pytest.mark.parametrize("mistake", [zeros_in_train_mode, data_of_another_scale, weights_loaded_afterwards])
def test_a_calibration_that_does_not_fit_fails_with_or_without_a_metric(mistake, evaluate, model, weights):
    mistake(model, weights)
    with pytest.raises(
        qat.QatError, match="accuracy is 0" if evaluate else "away from that of the same weights in float"
    ):
        export(model, evaluate=evaluate)
    assert export(model, evaluate=evaluate, **{"max_drop" if evaluate else "max_error": None}).passed


def test_a_good_model_is_judged_on_real_samples_whatever_the_example(model):
    report = export(calibrated(model, X), torch.randn(8, 64))
    assert report.agreement["quantization_error"] > 0.3
    assert (report.distance_from_float["on"], report.distance_from_float["error"] < 0.03) == ("real samples", True)
    assert not [note for note in report.notes if "slower" not in note]


def test_real_samples_are_in_no_file(model):
    secret = torch.full((16, 64), 0.123456).cumsum(1) / 8
    calibrated(model, secret)
    torch.save(model, pickled := io.BytesIO())
    torch.save(model.state_dict(), pickled)
    export(model, secret)
    assert secret[0].numpy().tobytes() not in pickled.getvalue() + Path("model.onnx").read_bytes()


def test_a_restored_model_is_judged_by_what_was_done_to_it(model):
    ruined = calibrated(copy.deepcopy(model), X / 255)
    with pytest.raises(qat.QatError, match="on the example"):
        export(qat.restore(build(), ruined.state_dict()))
    trained = fit(calibrated(model, X), Y, 2, 1e-4)
    assert "training has changed its weights" in export(qat.restore(build(), trained.state_dict())).notes[-1]


@pytest.mark.parametrize(("lr", "passes"), [(1e-4, True), (0.5, False)])
def test_a_distilled_model_is_held_to_its_teacher(lr, passes, model):
    teacher, optimizer = qat.Teacher(calibrated(model, X)), torch.optim.Adam(model.parameters(), lr)
    for _ in range(5):
        optimizer.zero_grad()
        teacher.loss(model.train()(X), X).backward()
        optimizer.step()
    if passes:
        assert export(model).distance_from_float["against"] == "original"
    else:
        with pytest.raises(qat.QatError, match="away from the original model's"):
            export(model)


def test_the_worst_output_is_the_one_reported():
    model = Wired(lambda m, x: {"fine": m.a(x), "coarse": m.b(x)}, a=nn.Linear(64, 16), b=nn.Linear(64, 16))
    calibrated(model, X, mapping=qat.QConfigMapping().set_module_name("b", qat.QConfig.static(weight_bits=2)))
    simulated, plain = model(X[:8])["coarse"], qat.set_phase(copy.deepcopy(model), fake_quant=False)(X[:8])["coarse"]
    report = export(model, max_error=None)
    assert report.distance_from_float["output"] == "coarse"
    assert report.agreement["quantization_error"] == pytest.approx(
        float((simulated - plain).norm() / simulated.norm()), rel=0.3
    )


@pytest.mark.parametrize("scheme", [None, qat.QConfig.dynamic()])
def test_a_model_that_returns_only_nan_fails(scheme):
    model = Wired(lambda m, x: (-1 - m.fc(x).square()).log(), fc=nn.Linear(64, 4))
    with pytest.raises(qat.QatError, match="output 0 is all NaN"):
        export(calibrated(model, X, mapping=scheme), max_error=None)


def failures(scores, samples=1000, trained=False, **limits):
    limits, (name,) = Limits.named(limits), scores
    metrics = {
        variant: {name: value} for variant, value in zip(("float", "simulated", "int8"), scores[name], strict=True)
    }
    return " ".join(limits.on_metrics(metrics, limits.judged([name], {}), samples, trained))


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ({"val_loss": (0.5, 0.9, 0.9)}, {"monitor": "val_loss"}, "max_drop"),
        ({"val_loss": (0.9, 0.5, 0.5)}, {"monitor": "val_loss"}, None),
        ({"val_loss": (0.5, 0.9, 0.9)}, {"trained": True}, None),
        ({"val_loss": (0.5, 0.9, 0.9)}, {"trained": True, "max_drop": 0.05}, "max_drop"),
        ({"accuracy": (0.9, 0.5, 0.5)}, {"trained": True}, "max_drop"),
        ({"mse": (1e-6, 0.04, 0.04)}, {}, "max_drop"),
        ({"mse": (1e-6, 1.02e-6, 1.03e-6)}, {}, None),
        ({"accuracy": (1.0, 0.0, 0.0)}, {"samples": 2}, "max_drop"),
        ({"accuracy": (1.0, 0.5, 0.5)}, {"samples": 2}, "max_drop"),
        ({"accuracy": (1.0, 0.95, 0.9)}, {"samples": 20}, None),
        ({"accuracy": (1.0, 0.95, 0.95)}, {"samples": 20, "max_drop": 0.02}, "max_drop=0.02"),
        ({"accuracy": (0.9, 0.9, 0.88)}, {}, "metric_tolerance"),
        ({"map_50": (0.04, 0.01, 0.01)}, {}, "max_drop"),
        ({"top1": (76.0, 73.0, 73.0)}, {}, None),
        ({"top1": (76.0, 71.0, 71.0)}, {}, "max_drop"),
        ({"accuracy": (0.9, float("nan"), float("nan"))}, {}, "max_drop=None would accept"),
        ({"iou_3": (float("nan"),) * 3}, {}, None),
        ({"zing": (5.0, 5.1, 5.1)}, {}, None),
        ({"zing": (5.0, 9.0, 9.0)}, {}, "is a higher value better?"),
        ({"zing": (5.0, 9.0, 9.0)}, {"higher_is_better": True}, None),
        ({"zing": (5.0, 9.0, 9.0)}, {"higher_is_better": False}, "max_drop"),
    ],
)
def test_direction_and_scale_fit_the_metric(scores, options, expected):
    found = failures(scores, **options)
    assert expected in found if expected else not found


def test_names_that_say_their_direction():
    higher = [
        "val/accuracy",
        "top5Acc",
        "val_f1",
        "mIoU",
        "R2",
        "val_acc/dataloader_idx_1",
        "MulticlassAUROC",
        "mAcc",
        "valacc",
    ]
    lower = ["val_loss", "valloss", "dice_loss", "WER", "top1_error", "perplexity", "rmse"]
    assert [name for name in higher if higher_is_better(name) is not True] == []
    assert [name for name in lower if higher_is_better(name) is not False] == []
    assert {higher_is_better(name) for name in ("total", "lr", "accumulated", "mapping_size")} == {None}


def test_a_limit_that_cannot_apply_is_refused(model):
    calibrated(model, X)
    for limits in ({"max_drop": 0.01}, {"monitor": "accuracy"}, {"metric_tolerance": 0}, {"higher_is_better": False}):
        with pytest.raises(qat.QatError, match="needs a task metric"):
            export(model, **limits)
    with pytest.raises(qat.QatError, match="needs a task metric"):
        export(model, evaluate=lambda m: {"accuracy": 1.0}, max_drop=0.01)
    with pytest.raises(qat.QatError, match="max_error="):
        export(model, evaluate=accuracy, max_error=1e-4)
    with pytest.raises(qat.QatError, match="needs a task metric, and this fit has no validation"):
        trainer(qat.QuantizationAwareTraining(), qat.Int8Export(max_drop=0.1)).fit(Digits(model), data(Y))


class Digits(L.LightningModule):
    def __init__(self, net, lr=0.01):
        super().__init__()
        self.net, self.lr, self.example_input_array = net, lr, torch.randn(1, 64)
        self.hits = torchmetrics.classification.MulticlassAccuracy(10, average="micro")

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] + 0.01 * torch.randn_like(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx):
        self.hits(self(batch[0]), batch[1])
        self.log_dict({"hits": self.hits, "seen": float(batch_idx + torch.rand(()))}, batch_size=len(batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def data(labels):
    return DataLoader(TensorDataset(X, labels), 128)


@pytest.mark.parametrize("max_samples", [None, 500])
def test_the_callback_fails_a_ruined_run_with_no_monitor_and_keeps_its_checkpoint(max_samples, model):
    start, logger = float(accuracy(model)["accuracy"]), CSVLogger(".")
    exporting = qat.Int8Export(runtimes="onnxruntime", max_samples=max_samples)
    with pytest.raises(qat.QatError, match=r"hits is .* before quantization.*kept in export/unexported\.ckpt") as error:
        trainer(qat.QuantizationAwareTraining(), exporting, logger=logger).fit(Digits(model), data(WRONG), data(Y))
    report = error.value.report
    assert report.judged == {"hits": True}
    assert report.metrics["original"]["hits"] == pytest.approx(start, abs=0.02 if max_samples else 1e-6)
    assert f"original {report.metrics['original']['hits']:.4g}" in Path("export/failed_report.html").read_text("utf-8")
    logger.save()
    assert "export/original/hits" in Path(logger.log_dir, "metrics.csv").read_text()
    assert export(qat.restore(Digits(build()), "export/unexported.ckpt")).passed


def test_scoring_the_start_changes_nothing_and_survives_a_resume():
    def run(*extra, epochs=3, **options):
        torch.manual_seed(0)
        quantizing = qat.QuantizationAwareTraining(quantize_at=1, freeze_bn_at=2, freeze_observers_at=2)
        module = Digits(build())
        fitting = trainer(quantizing, qat.Resumable(), *extra, max_epochs=epochs)
        fitting.fit(module, data(Y), data(Y), **options)
        return snapshot(module), fitting

    unbroken, resumed = (qat.Int8Export(runtimes="onnxruntime") for _ in range(2))
    assert same_state(run()[0], run(unbroken)[0])
    run(qat.Int8Export(runtimes="onnxruntime"), ModelCheckpoint(".", "two"), epochs=2)
    run(resumed, ckpt_path="two.ckpt")
    floating = trainer(max_epochs=1)
    torch.manual_seed(0)
    floating.fit(Digits(build()), data(Y), data(Y))
    assert resumed.report.metrics["original"]["hits"] == unbroken.report.metrics["original"]["hits"]
    assert unbroken.report.metrics["original"]["hits"] == pytest.approx(
        float(floating.callback_metrics["hits"]), abs=0.02
    )


def test_validation_that_needs_a_training_step_first_costs_only_the_original_score(model):
    class Averaging(Digits):
        losses = ()

        def training_step(self, batch, batch_idx):
            self.losses += (1.0,)
            return super().training_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            self.log("mean", sum(self.losses) / len(self.losses))

    module, exporting = Averaging(model, 1e-4), qat.Int8Export(runtimes="onnxruntime")
    module.weight = nn.Parameter(torch.tensor(1.0))
    trainer(qat.QuantizationAwareTraining(), exporting, num_sanity_val_steps=0).fit(module, data(Y), data(Y))
    assert exporting.report.metrics["original"] == {}
    assert "validation failed then (ZeroDivisionError" in exporting.report.notes[0]
