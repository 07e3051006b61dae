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
