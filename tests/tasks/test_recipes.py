"""The detection and language_model recipes, and their data."""

import json
import math
from pathlib import Path

import pytest
import torch
from commands import report_in
from PIL import Image
from transformer_nets import gpt2, save_tokenizer

import qat
from qat.cli.main import main
from qat.tasks.coco import Coco
from qat.tasks.plain_text import PlainText


def write_coco(path="annotations/instances_train.json", count=8, **changes):
    """A bright square on each picture. The ids have gaps, as COCO's own do."""
    Path("train").mkdir(exist_ok=True)
    images, annotations = [], []
    for index in range(count):
        picture = Image.new("RGB", (48 + index, 40))
        picture.paste("red" if index % 2 else "white", (index, 5, index + 24, 29))
        picture.save(f"train/{index}.png")
        images.append({"id": index * 3, "file_name": f"{index}.png", "width": 48 + index, "height": 40})
        annotations.append({"image_id": index * 3, "category_id": 9 if index % 2 else 4, "bbox": [index, 5, 24, 24]})
    categories = [{"id": 9, "name": "red"}, {"id": 4, "name": "white"}]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories} | changes)
    )
    return path


def test_boxes_stay_on_their_objects_also_when_mirrored():
    (data := Coco(write_coco(), val_share=0.3)).setup("fit")
    assert data.classes == ["(background)", "white", "red"]
    lefts = set()
    for image, target in (data.train_set[0] for _ in range(12)):
        left, top, right, bottom = map(int, target["boxes"][0])
        assert image[0].sum() == image[0, top:bottom, left:right].sum() == 24 * 24
        assert data.classes[target["labels"][0]] == ("white" if image[1].any() else "red")
        lefts.add(left)
    assert len(lefts) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotations": [{"image_id": 0, "category_id": 4, "bbox": [1, 2, 3]}]}, "annotations.0.bbox"),
        ({"annotations": [{"image_id": 1, "category_id": 4, "bbox": [1, 2, 3, 4]}]}, "annotation 0 names an image"),
        ({"images": [{"id": 0, "file_name": "gone.png"}]}, "Set data.images"),
        (
            {"images": [{"id": i, "file_name": f"{i}.png", "width": 40} for i in (0, 1)], "annotations": []},
            "would not fit",
        ),
    ],
)
def test_annotations_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(qat.QatError, match=message):
        (data := Coco(write_coco(**changes))).setup("fit")
        data.val_set[0]


@pytest.mark.slow
def test_the_detection_recipe_scores_the_file_by_map():
    data = [f"data.{split}={write_coco()}" for split in ("train", "val")]
    settings = ["model=custom", "model._target_=detectors.ssd", "data.num_workers=0", "data.batch_size=2"]
    settings += ["optimizer.lr=0.005", "trainer.max_epochs=8", "trainer.check_val_every_n_epoch=8", "logger=csv"]
    main(["train", "recipe=detection", *data, *settings, "schedule.calibration_steps=2", "run_dir=a"])
    scores = {variant: each["val/map_50"] for variant, each in report_in("a/export")["metrics"].items() if each}
    assert scores["int8"] == pytest.approx(scores["simulated"], abs=0.02)
    assert scores["int8"] > 0.7


def write_text(count=400):
    Path("book.txt").write_text(" ".join(f"w{3 + index * 7 % 29}" for index in range(count)))
    gpt2().save_pretrained("model")
    save_tokenizer("model")


def test_a_long_text_is_tokenized_as_a_whole_and_its_end_is_held_out(monkeypatch):
    write_text()
    monkeypatch.setattr("qat.tasks.plain_text._PIECE", 50)
    (data := PlainText("book.txt", "model", block_length=20)).setup("fit")
    blocks = [each["input_ids"] for part in (data.train_set, data.val_set) for each in part]
    assert torch.cat(blocks).tolist() == [3 + index * 7 % 29 for index in range(400)]
    assert len(data.val_set) == 2
    with pytest.raises(qat.QatError, match="has 401 tokens, and 600 are needed"):
        PlainText("book.txt", "model", block_length=300).setup("fit")


@pytest.mark.slow
def test_the_language_model_recipe_reports_the_perplexity_of_a_file_that_generates(capsys):
    write_text()
    settings = ["model.name=model", "data.train=book.txt", "data.block_length=20", "data.batch_size=2"]
    main(
        [
            "train",
            "recipe=language_model",
            *settings,
            "optimizer.lr=0.02",
            "trainer.max_epochs=4",
            "logger=csv",
            "run_dir=a",
        ]
    )
    assert "val/perplexity" in capsys.readouterr().out.partition("\n")[0]
    file, held_out = qat.load("a/export/model.onnx"), (3 + torch.arange(360, 400) * 7 % 29).view(2, 20)
    perplexity = math.exp(file(input_ids=held_out, labels=held_out).loss)
    assert report_in("a/export")["metrics"]["int8"]["val/perplexity"] == pytest.approx(perplexity, rel=1e-3)
    assert file.generate(held_out[:1, :5], max_new_tokens=3).tolist() == held_out[:1, :8].tolist()
    main(["evaluate", "run_dir=a", "file=a/export/model.onnx"])
    assert f"{perplexity:.4f}"[:-1] in capsys.readouterr().out
