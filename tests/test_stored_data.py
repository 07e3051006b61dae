"""What a released version wrote keeps opening. The files are from stored_data_writer.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from nets import relative_error, sites, step, trainer
from stored_data_writer import (
    LOPSIDED,
    Gated,
    Mixer,
    Regressor,
    Tagger,
    Tied,
    nudged_net,
    regressor_callbacks,
    regressor_data,
    write_images,
)

import qat
from qat.cli.main import main

VERSION_1 = Path(__file__).parent / "stored" / "version_1"


@pytest.fixture(autouse=True)
def expected(isolated):
    shutil.copytree(VERSION_1, ".", dirs_exist_ok=True)
    return torch.load("expected.pt")


@pytest.mark.parametrize(
    ("file", "runtime"),
    [
        *(("tagger.onnx", "onnxruntime"), ("tagger.pt2", "torch"), ("regressor.onnx", "onnxruntime")),
        *(("regressor.onnx", "openvino"), ("run/export/model.onnx", "onnxruntime")),
    ],
)
def test_exports(file, runtime, expected):
    x, y = expected[Path(file).parts[0].partition(".")[0]]
    assert relative_error(qat.load(file, runtime)(x), y) < 0.01


@pytest.mark.parametrize(("kind", "file"), [(Tagger, "tagger.pt"), (Regressor, "regressor.ckpt")])
def test_checkpoints_restore_and_export(kind, file, expected):
    (x, y), model = expected[Path(file).stem], qat.restore(kind(), file).eval()
    assert relative_error(model(x), y) < 0.005
    qat.export(model, "again.onnx", x, runtimes="onnxruntime")
    assert relative_error(qat.load("again.onnx")(x), y) < 0.01


def test_a_version_2_checkpoint_keeps_its_plan_trains_on_and_exports():
    stored = torch.load(VERSION_1.with_name("version_2") / "mixer.pt")
    model, x = qat.restore(Mixer(), stored["state"]).eval(), stored["x"]
    assert relative_error(model(x), stored["y"]) < 1e-5
    step(model.train(), x)
    again = qat.restore(Mixer(), model.state_dict()).eval()
    qat.export(again, "again.onnx", x, runtimes="onnxruntime")
    assert relative_error(qat.load("again.onnx")(x), model.eval()(x)) < 0.01


def test_a_version_2_state_dict_brings_its_plan_into_a_model_that_is_now_planned_otherwise():
    stored = torch.load(VERSION_1.with_name("version_2") / "mixer.pt")
    x, qconfig = stored["x"], qat.QConfig.static(weight_bits=4)
    model = qat.prepare(Mixer(), qconfig, x)
    todays = str(qat.describe(model))
    model.load_state_dict(stored["state"])
    assert str(qat.describe(model)) != todays
    assert relative_error(model.eval()(x), stored["y"]) < 1e-5
    step(model.train(), x)
    qat.prepare(Mixer(), qconfig, x).load_state_dict(model.state_dict())
    for other in (qat.QConfig.static(), qat.QConfigMapping().set_global(None)):
        with pytest.raises(qat.QatError, match="another model, mapping"):
            qat.prepare(Mixer(), other, x).load_state_dict(stored["state"])


def test_version_3_checkpoints_and_their_exports_open():
    folder = VERSION_1.with_name("version_3")
    state, x, y = torch.load(folder / "tagger.pt").values()
    prepared = qat.prepare(Tagger(), None, x)
    prepared.load_state_dict(state)
    for model in (qat.restore(Tagger(), state).eval(), prepared.eval(), qat.load(folder / "tagger.onnx")):
        assert relative_error(model(x), y) < 0.01
    x, y = torch.load(folder / "net.pt")
    for file in ("net.tflite", "net.pte"):
        assert relative_error(qat.load(folder / file)(x), y) < 0.01


def test_a_lightning_checkpoint_trains_on():
    fitting = trainer(*regressor_callbacks(), max_epochs=4)
    fitting.fit(Regressor(), regressor_data(), ckpt_path="regressor.ckpt")
    assert fitting.global_step == 16
    assert len(fitting.callbacks[2].history.points) == 4


def report(path):
    return json.loads(Path(path).read_text())


@pytest.mark.slow
def test_a_run_folder_converts_evaluates_and_resumes_with_its_own_split(expected, capsys):
    stored, (x, y) = report("run/export/report.json"), expected["run"]
    main(["convert", "run_dir=run", "output=without_data.onnx"])
    assert relative_error(qat.load("without_data.onnx")(x), y) < 0.005
    assert report("without_data.report.json")["classes"] == ["dark", "light"]

    write_images()
    main(["convert", "run_dir=run", "output=run/export/model.onnx"])
    again = report("run/export/report.json")
    assert again["metrics"]["float"] == pytest.approx(stored["metrics"]["float"], rel=1e-4)
    assert again["preprocessing"].items() >= stored["preprocessing"].items()
    capsys.readouterr()
    main(["evaluate", "run_dir=run", f"file={VERSION_1 / 'run/export/model.onnx'}"])
    assert f"{stored['metrics']['float']['val/loss']:.4f}" in capsys.readouterr().out

    main(["train", "run_dir=run", "resume=true", "trainer.max_epochs=5"])
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 20
    assert report("run/export/report.json")["validation"]["samples"] == 5
    assert yaml.safe_load(Path("run/config.yaml").read_text())["logger"]["name"] == "\\${text}"
    Path("images/dark").rename("images/zebra")
    with pytest.raises(SystemExit, match="class 'zebra', which the checkpoint was not trained on"):
        main(["convert", "run_dir=run"])


def test_the_files_name_no_machine():
    for file in filter(Path.is_file, VERSION_1.rglob("*")):
        assert not any(place in file.read_bytes() for place in (b"/tmp", b"/home", b"/root", b"site-packages")), file


@pytest.mark.parametrize("settings", [{}, {"group_size": 32}], ids=["rows", "groups"])
def test_version_4_checkpoints_keep_their_rounding_exactly_and_can_be_saved_again(settings):
    state, x, y = torch.load(VERSION_1.with_name("version_4") / "nudged.pt")["groups" if settings else "rows"]
    prepared = qat.prepare(nudged_net(), qat.QConfig.static(weight_bits=4, **settings), x)
    prepared.load_state_dict(state)
    for model in (prepared, qat.restore(nudged_net(), state), qat.restore(nudged_net(), prepared.state_dict())):
        assert relative_error(model.eval()(x), y) < 1e-6


def test_a_version_4_checkpoint_with_limits_of_its_own_keeps_its_groups_scales():
    state, x, y = torch.load(VERSION_1.with_name("version_4") / "lopsided.pt")
    prepared = qat.prepare(torch.nn.Linear(64, 8), LOPSIDED, x)
    prepared.load_state_dict(state)
    for model in (prepared, qat.restore(torch.nn.Linear(64, 8), prepared.state_dict())):
        assert relative_error(model.eval()(x), y) < 1e-6


def test_a_version_4_checkpoint_keeps_its_static_layer_behind_a_gate():
    state, x, y = torch.load(VERSION_1.with_name("version_4") / "gated.pt")
    for _ in range(2):
        model = qat.prepare(Gated(), None, x)
        assert sites(model)["down:linear"].status == "dynamic"
        todays = model.state_dict()
        model.load_state_dict(state)
        assert sites(model)["down:linear"].status == "int8"
        assert relative_error(model.eval()(x), y) < 1e-6
        state = model.state_dict()
    with pytest.raises(qat.QatError, match="another model, mapping"):
        qat.prepare(Gated(), qat.QConfig.static(), x).load_state_dict(todays)
    with pytest.raises(qat.QatError, match="another model, mapping"):
        qat.prepare(Gated(), None, x).load_state_dict(qat.prepare(Gated(), qat.QConfig.static(), x).state_dict())


def test_a_version_4_table_keeps_its_own_rounding_beside_its_tied_layer_in_bf16_too():
    state, ids, y = torch.load(VERSION_1.with_name("version_4") / "tied.pt")
    model = qat.restore(Tied(), state).eval()
    assert relative_error(model(ids), y) < 1e-6
    assert relative_error(model.bfloat16()(ids), y) < 0.05
