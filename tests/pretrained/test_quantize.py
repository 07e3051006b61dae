"""`qat.quantize` and `qat quantize`: each kind of model and of samples."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import soundfile
import timm
import torch
import transformers as hf
from commands import error_of, report_in
from nets import HELPERS, Net, Wired, images, relative_error, same_state, snapshot, wide
from PIL import Image
from transformer_nets import gpt2, save_tokenizer, tokens, whisper

import qat
from qat.cli.main import main
from qat.pretrained import models
from qat.pretrained.samples import Reading, read_samples
from qat.support.examples import Example
from qat.tuning.losses import real_tokens


def write_photos(count=10):
    for index in range(count):
        path = Path("photos", *["nested"] * (index % 2), f"{index}.{'JPG' if index % 3 else 'png'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(numpy.random.default_rng(index).integers(0, 255, (20 + index, 30, 3), numpy.uint8)).save(path)


def texts(count=12):
    return [" ".join(f"w{3 + (row * 7 + at * 5) % 58}" for at in range(3 + row % 6)) for row in range(count)]


def saved(model, folder="model"):
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def rows_of(source, model, **settings):
    samples = read_samples(source, model, Reading(**settings), False, 0)
    return [*samples.held_out, *samples.training]


@pytest.mark.slow
def test_a_timm_folder_keeps_its_head_and_its_preprocessing(capsys):
    settings = {"input_size": (3, 16, 16), "mean": (0.2, 0.3, 0.4), "crop_pct": 0.8}
    model = timm.create_model("test_resnet", num_classes=7, pretrained_cfg_overlay=settings).eval()
    timm.models.save_for_hf(model, "saved", safe_serialization=True)
    write_photos()
    main(["quantize", "model=timm", "model.name=saved", "samples=photos", "output=out/model.onnx"])
    report, printed = report_in("out"), capsys.readouterr().out
    assert report["samples"] == {"given": 10, "calibrated_on": 8, "held_out": 2}
    assert report["preprocessing"]["mean"] == [0.2, 0.3, 0.4]
    assert "cosine to float" in printed and " kB" in printed
    assert "test_resnet (ResNet)</b>: " in Path("out/report.html").read_text()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open("photos/0.png"))[None]
    assert any(torch.equal(row, x[0]) for call in rows_of("photos", model) for row in call.args[0])
    assert relative_error(qat.load("out/model.onnx")(x), model(x)) < 0.1


@pytest.mark.slow
def test_a_language_model_by_its_folder_generates():
    Path("texts.txt").write_text("\n\n".join(texts()))
    report = qat.quantize(saved(model := gpt2().eval()), "texts.txt", "out/model.onnx", steps=2)
    assert report.metrics["int8"]["same top class"] > 0.7
    assert qat.load("out/model.onnx").generate(**tokens(), max_new_tokens=3, min_new_tokens=3).shape == (4, 15)
    assert relative_error(qat.load("out/model.onnx")(**tokens()).logits, model(**tokens()).logits) < 0.2


@pytest.mark.slow
def test_speech_is_resampled_and_the_decoder_gets_the_models_own_answers():
    whisper().save_pretrained("model")
    hf.WhisperFeatureExtractor(8, 400, hop_length=20, chunk_length=1, n_fft=40).save_pretrained("model")
    Path("sounds").mkdir()
    for index in range(5):
        soundfile.write(f"sounds/{index}.wav", numpy.sin(numpy.arange(8000) * 0.02 * (index + 1)), 8000)
    report = qat.quantize("model", "sounds", "out/model.onnx")
    assert "encoder_model.onnx" in report.files
    assert report.metrics["int8"]["cosine to float"] > 0.98


def test_texts_come_alike_from_each_kind_of_file():
    model = models.by_name(saved(gpt2()))
    Path("a.txt").write_text("\ufeff" + "\r\n\r\n".join(texts()))
    Path("a.CSV").write_text("My texts\n\nid;Text\n" + "".join(f"1;{text}\n" for text in texts()))
    Path("a.tsv").write_text("".join(f"0\t{text}\n" for text in texts()), "utf-16")
    Path("a.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in texts()))
    files = {
        "a.txt": {},
        "a.CSV": {},
        "a.tsv": {"text_column": 1, "encoding": "utf-16"},
        "a.jsonl": {"text_column": "body"},
    }
    expected = [call.kwargs["input_ids"].tolist() for call in rows_of(texts(), model)]
    for file, settings in files.items():
        assert [call.kwargs["input_ids"].tolist() for call in rows_of(file, model, **settings)] == expected
    assert {call.kwargs["input_ids"].shape for call in rows_of(texts(), model, max_length=4, batch_size=2)} <= {
        (2, 3),
        (2, 4),
    }
    with pytest.raises(qat.QatError, match="text_column="):
        rows_of("a.jsonl", model)


def test_tensors_come_alike_in_each_form_and_none_is_both_trained_on_and_held_out():
    x = images(20)
    numpy.savez("named.npz", x=x.double().numpy(), labels=numpy.zeros(20))
    numpy.savez("plain.npz", x.numpy())
    for source in (
        x,
        {"x": x},
        x.numpy(),
        "named.npz",
        "plain.npz",
        [x],
        x.split(2),
        iter([(each,) for each in x.split(4)]),
    ):
        got = torch.cat([call(lambda x: x) for call in rows_of(source, Net())])
        assert sorted(got.flatten(1).tolist()) == sorted(x.flatten(1).tolist())


def test_rows_and_images_of_any_mode_may_come_in_a_list():
    assert {call.args[0].shape[1:] for call in rows_of(list(torch.ones(9, 4)), Net())} == {(4,)}
    photos = [Image.new(mode, (20, 20)) for mode in ("RGB", "L", "RGBA", "P")]
    assert {call.args[0].shape[1] for call in rows_of(photos, timm.create_model("test_resnet"))} == {3}


def test_a_list_of_batches_is_sampled_all_over_and_a_tuple_is_one_call():
    seen = torch.cat([call.args[0] for call in rows_of([torch.full((32, 2), float(i)) for i in range(100)], Net())])
    assert seen.min() < 20 < 80 < seen.max()
    assert {len(call.args) for call in rows_of((torch.ones(9, 4), torch.ones(9)), Wired(None))} == {2}


def test_ones_own_preprocessing_gets_decoded_samples_from_any_source():
    write_photos(4)
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("one\nthree")
    sizes = rows_of(sorted(Path("photos").glob("*.*")), Net(), preprocess=lambda image: torch.tensor(image.size))
    assert sorted(call.args[0].tolist() for call in sizes) == [[[30, 20]], [[30, 22]]]
    for source in ("texts", ("one", "three")):
        lengths = rows_of(source, Net(), preprocess=lambda text: torch.tensor(len(text)))
        assert sorted(int(call.args[0]) for call in lengths) == [3, 5]


def test_what_fills_up_an_ended_answer_is_not_scored():
    answers = torch.tensor([[0, 5, 2, 0, 0], [0, 5, 5, 7, 8]])
    assert real_tokens(answers[..., None], Example((), {"decoder_input_ids": answers})).flatten().tolist() == [
        0,
        5,
        2,
        0,
        5,
        5,
        7,
    ]


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        ("nowhere", {}, "no samples at"),
        ("photos", {}, "does not say how its inputs are made"),
        ("photos", {"preprocess": lambda image: torch.ones(image.size)}, "do not stack"),
        ("objects.npz", {}, "no arrays of numbers"),
        ("unnamed.npz", {}, "Name its inputs"),
        (images(1), {}, "one sample"),
        (images(), {"max_length": 9}, "max_length has no effect"),
        (images(), {"learning_rate": 0.1}, "is for steps"),
        (images(), {"generate": True}, "holds none"),
        ([(images(), torch.zeros(8))], {}, "without the labels"),
    ],
)
def test_bad_samples_and_pointless_settings_are_refused(samples, settings, message):
    write_photos(6)
    numpy.savez("objects.npz", numpy.array([{}]))
    numpy.savez("unnamed.npz", a=numpy.ones(4), b=numpy.ones(4))
    with pytest.raises(qat.QatError, match=message):
        qat.quantize(Net(), samples, "model.onnx", **settings)
    assert not list(Path().glob("*model*"))


@pytest.mark.slow
def test_distillation_gains_on_other_samples_and_never_ships_worse_than_calibration():
    model, x, other = wide().train(), images(160), images(256, seed=5)
    before, expected = snapshot(model), copy.deepcopy(model).eval()(other)
    runs = {"calibrated": {}, "distilled": {"steps": 60}, "diverged": {"steps": 5, "learning_rate": 10.0}}
    qconfig = qat.QConfig.static(weight_bits=4, tune_rounding=False)
    reports = {name: qat.quantize(model, x, f"{name}.onnx", mapping=qconfig, **run) for name, run in runs.items()}
    calibrated, distilled, diverged = (qat.load(f"{name}.onnx")(other) for name in runs)
    assert relative_error(distilled, expected) < 0.9 * relative_error(calibrated, expected)
    assert reports["diverged"].distillation["kept_step"] == 0
    assert torch.equal(diverged, calibrated)
    assert model.training and same_state(snapshot(model), before)


@pytest.mark.slow
def test_two_ranks_share_the_work_and_write_one_file():
    torch.save((model := wide().eval()).state_dict(), "weights.pt")
    numpy.savez("x.npz", images(160).numpy())
    settings = ["model._target_=nets.wide", "init_from=weights.pt", "samples=x.npz", "qconfig.weight_bits=4"]
    settings += ["qconfig.tune_rounding=false"]
    settings += ["steps=30", "trainer.devices=2", "trainer.accelerator=cpu", "export.runtimes=onnxruntime"]
    command = [sys.executable, "-m", "qat.cli", "quantize", "--config-dir", HELPERS, *settings]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Wrote and checked") == 1
    run = report_in(".")["distillation"]
    assert run["loss"] < 0.9 * run["loss_after_calibration"]
    assert relative_error(qat.load("model.onnx")(images(seed=5)), model(images(seed=5))) < 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("samples=x.npz", "needs a model"),
        ("model=timm", "needs samples"),
        ("model=timm model.name=resnet81 samples=.", "Did you mean"),
        ("model=timm model.pretrained=false samples=.", "leaves the weights random"),
        ("model=timm samples=. optimizer.lr=1", "no effect on qat quantize"),
    ],
)
def test_the_command_says_what_is_missing(arguments, message):
    assert message in error_of("quantize", *arguments.split())


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_file():
    numpy.savez("x.npz", images(20).numpy())
    main(
        [
            "quantize",
            "-m",
            "model._target_=nets.wide",
            "samples=x.npz",
            "qconfig.weight_bits=8,4",
            "output=s/model.onnx",
        ]
    )
    assert report_in("s/0")["size_bytes"]["int8"] > 1.4 * report_in("s/1")["size_bytes"]["int8"]


def test_a_name_must_say_whose_model_it_is():
    with pytest.raises(qat.QatError, match="timm/resnet18, torchvision/resnet18"):
        qat.quantize("resnet18", images(), "model.onnx")
