"""The audio recipe and its files."""

import json
from pathlib import Path

import numpy
import pytest
import soundfile
import torch

import qat
from qat.cli.main import main
from qat.tasks.audio import AudioFolder


def tone(path, hertz, seconds=0.3, rate=16000, channels=1, volume=0.5, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    time = numpy.arange(int(seconds * rate)) / rate
    wave = volume * numpy.sin(2 * numpy.pi * hertz * time) * numpy.hanning(len(time))
    soundfile.write(path, numpy.tile(wave[:, None], channels), rate, **options)


def loaded(root, **options):
    data = AudioFolder(root, **options)
    data.setup("fit")
    return data


def test_rate_channels_depth_and_volume_make_no_difference():
    tone("d/train/a/plain.wav", 440)
    tone("d/train/b/x.wav", 2000)
    tone("d/Val/A/1.WAV", 440, rate=44100, channels=2, subtype="PCM_24")
    tone("d/Val/A/2.wav", 440, rate=8000, volume=0.05, subtype="FLOAT")
    Path("d/Val/A/._1.wav").write_text("a resource fork")
    data = loaded("d")
    assert [label for _, label in data.val_set] == [0, 0]
    for features, _ in data.val_set:
        torch.testing.assert_close(features, data.train_set[0][0], atol=0.05, rtol=0)
    assert (data.train_set[1][0] - data.train_set[0][0]).abs().max() > 1


def test_classes_and_the_split_can_come_from_names():
    for name in ("yes_ann_0", "Yes_bo_7", "no-ann-1", "no-bo-9"):
        tone(f"d/recordings/{name}.wav", 440)
    data = loaded("d", val_pattern=r"[0-4]$")
    assert data.classes == ["no", "yes"]
    assert [path.stem for path, _ in data.val_set.samples] == ["no-ann-1", "yes_ann_0"]


def test_errors_name_the_cause():
    tone("d/a_1.wav", 440)
    tone("d/a_2.wav", 440, seconds=0)
    Path("d/b_1.wav").write_text("not audio")
    data = loaded("d", val_pattern="b_")
    with pytest.raises(qat.QatError, match=r"b_1.wav is not readable"):
        data.val_set[0]
    with pytest.raises(qat.QatError, match=r"a_2.wav is empty"):
        data.train_set[1]
    tone("d/nameless.wav", 440)
    with pytest.raises(qat.QatError, match="shows no class"):
        loaded("d")


@pytest.mark.slow
def test_the_recipe_with_a_part_set_on_the_command_line(capsys):
    for i in range(12):
        tone(f"d/low/{i}.wav", 300 + i, seconds=0.1 + i / 50)
        tone(f"d/high/{i}.wav", 3000 + i, seconds=0.1 + i / 50, rate=22050, channels=2)
    settings = ["recipe=audio", "data.root=d", "model.width=16", "qconfig.modules.rnn.cell_state.activation_bits=16"]
    main(["train", *settings, "data.batch_size=4", "trainer.max_epochs=4", "logger=csv", "run_dir=a"])
    report = json.loads(Path("a/export/report.json").read_text())
    assert report["metrics"]["int8"]["val/accuracy"] == 1
    assert list(report["inputs"]) == ["features", "lengths"]
    main(["plan", "run_dir=a"])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "reverse cell_state" in line)
    assert "16 bit" in line


@pytest.mark.parametrize("samples", [[0] * 800, [300] * 800, [0, 1, -1, 0, 1] * 160])
def test_silence_has_the_quietest_features(samples):
    tone("d/a_1.wav", 440)
    soundfile.write("d/b_1.wav", numpy.array(samples, "int16"), 8000)
    assert loaded("d", val_pattern="b_").val_set[0][0].unique().tolist() == [-1]


def test_names_with_composed_and_decomposed_accents_are_one_class():
    for name in ("été_1", "e\u0301te\u0301_2", "hiver_1"):
        tone(f"d/{name}.wav", 440)
    data = loaded("d", val_pattern="été_2")
    assert (data.classes, [label for _, label in data.val_set.samples]) == (["hiver", "été"], [1])


def test_no_recording_is_dropped_in_silence():
    tone("d/training_set/a_1.wav", 440)
    tone("d/training_set/b_1.au", 440)
    tone("d/test_set/b_2.caf", 440)
    assert [label for _, label in loaded("d").val_set] == [1]
    Path("d/training_set/a_memo.m4a").touch()
    with pytest.raises(qat.QatError, match=r"a_memo\.m4a.*Convert them to WAV"):
        loaded("d")


@pytest.mark.parametrize("setting", [{"val_share": 0.1}, {"val_pattern": "1"}, {"label_pattern": "(.)"}])
def test_a_setting_without_effect_is_refused_except_in_a_run_of_the_first_release(setting):
    for name in ("train/a/1", "train/b/1", "val/a/1"):
        tone(f"d/{name}.wav", 440)
    with pytest.raises(qat.QatError, match=f"{next(iter(setting))} has no effect"):
        loaded("d", **setting)
    data = AudioFolder("d", **setting)
    data.load_state_dict({"version": 1, "classes": None, "num_classes": 2})
    data.setup("fit")
    assert data.classes == ["a", "b"]


def test_the_last_class_folder_left_is_still_a_class():
    for i in range(20):
        tone(f"d/b/a_{i}.wav", 440)
    data = AudioFolder("d")
    data.load_state_dict({"version": 2, "classes": ["a", "b"], "num_classes": 2, "pinned": {}})
    data.setup("fit")
    assert {label for _, label in data.val_set.samples} == {1}
