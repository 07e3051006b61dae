"""Users' files, as they really come."""

import gzip
import json
import struct
from pathlib import Path

import numpy
import pytest
from PIL import Image

import qat
from qat.tasks.image_folder import ImageFolder
from qat.tasks.small_images import FashionMNIST
from qat.tasks.text import TextFiles


def save_images(*paths, mode="RGB"):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (9, 7)).save(path)


def folder(**options):
    data = ImageFolder("images", image_size=8, **options)
    data.setup("fit")
    return data


def test_an_untidy_image_folder():
    save_images("images/Train/cat/a.JPG", "images/Train/dog/deep/b.png", "images/Valid/Dog/c.png")
    save_images("images/Train/cat/gray.png", mode="L")
    save_images("images/Train/dog/alpha.png", "images/Train/.ipynb_checkpoints/x.png", mode="RGBA")
    Path("images/Train/empty").mkdir()
    for litter in ("._a.JPG", "Thumbs.db"):
        Path("images/Train/cat", litter).write_text("litter")
    data = folder()
    assert data.classes == ["cat", "dog"]
    assert [(image.shape, label) for image, label in data.train_set] == [((3, 8, 8), label) for label in (0, 0, 1, 1)]
    assert [label for _, label in data.val_set] == [1]


def test_a_16_bit_image_keeps_its_brightness():
    save_images("images/train/a/a.png", "images/train/b/b.png")
    Path("images/val/a").mkdir(parents=True)
    Image.fromarray(numpy.full((9, 9), 32896, numpy.uint16)).save("images/val/a/deep.png")
    assert float(folder(mean=[0] * 3, std=[1] * 3).val_set[0][0].mean()) == pytest.approx(0.5, abs=0.01)


def test_class_folders_alone_are_split_the_same_way_each_time():
    save_images(*(f"images/{name}/{i}.png" for name in ("car", "train") for i in range(10)))
    first, second = folder(), folder()
    assert first.val_set.samples == second.val_set.samples
    assert [label for _, label in first.val_set.samples] == [0, 1, 1, 1]
    assert not set(first.val_set.samples) & set(first.train_set.samples)


def test_image_folder_errors_name_the_cause():
    with pytest.raises(qat.QatError, match="not a folder"):
        folder()
    save_images("images/train/cat/a.png", "images/train/dog/a.png", "images/val/cats/a.png")
    with pytest.raises(qat.QatError, match="Did you mean 'cat'"):
        folder()
    Path("images/val/cats").rename("images/val/cat")
    Path("images/val/cat/a.png").write_text("not an image")
    with pytest.raises(qat.QatError, match=r"a\.png is not a readable image"):
        folder().val_set[0]


def test_fashion_mnist_from_a_folder():
    for split in ("train", "t10k"):
        pixels = struct.pack(">4I", 0x803, 3, 28, 28) + bytes([255]) * 3 * 784
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        Path(f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I3B", 0x801, 3, 9, 0, 4))
    data = FashionMNIST(".", download=False)
    data.setup("fit")
    images, labels = next(iter(data.val_dataloader()))
    assert (images.shape, images.min(), labels.tolist()) == ((3, 1, 28, 28), 1, [9, 0, 4])
    Path("t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels[:99]))
    with pytest.raises(qat.QatError, match="not a whole IDX file"):
        FashionMNIST(".", download=False).setup("fit")


EXPECTED = [(1, ['"So" good, café']), (0, ["bad; sad"]), (1, ["NA"]), (0, ["007"])]
CLEAN = 'text,label\n"""So"" good, café",1\nbad; sad,0\nNA,1\n007,0\n'
TABS = '"So" good, café\t1\nbad; sad\t0\nNA\t1\n007\t0\n'


def texts(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = TextFiles(name, "unused", val=name, **options)
    data.read()
    return data.train_set


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("clean.csv", CLEAN, {}),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        ("title.csv", "My reviews, 2nd try\n\n" + CLEAN.replace("text,label", " Text , LABEL"), {}),
        ("gaps.csv", CLEAN.replace("\n", ",\n,,\n\n"), {}),
        ("semicolon.csv", 'label;text\n1,0;"""So"" good, café"\n0;"bad; sad"\n1.0;NA\n0;007', {}),
        ("typed.csv", CLEAN.replace("bad; sad,0", "bad;\xa0sad ,0.00E+00"), {}),
        ("legacy.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("raw.tsv", "text\tlabel\n" + TABS, {}),
        ("quoted.txt", "text\tlabel\n" + TABS.replace('"So" good, café', '"""So"" good, café"'), {}),
        ("headless.tsv", TABS, {"text_column": 0, "label_column": 1}),
        ("lines.jsonl", "\n\n".join(json.dumps({"Label": y, "text": x[0]}) for y, x in EXPECTED), {}),
    ],
)
def test_variations_of_a_text_file_give_the_same_rows(name, content, options):
    assert texts(name, content, **options) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", CLEAN.replace("label", "labels"), {}, "Did you mean 'labels'"),
        ("a.csv", CLEAN + "good, really,1", {}, "line 6 has 3 cells"),
        ("a.csv", CLEAN + "no label,", {}, "line 6 has no label"),
        ("a.csv", CLEAN + '"open,1\nmore,0', {}, "quotation marks"),
        ("a.csv", CLEAN + CLEAN, {}, "line 6 repeats the header"),
        ("a.csv", CLEAN.encode("utf-16"), {}, "data.encoding"),
        ("a.csv", "", {}, "empty"),
        ("a.tsv", "text\tlabel\n" + TABS * 2, {"text_column": 0, "label_column": 1}, "looks like a header"),
        ("a.tsv", TABS, {"text_column": 1, "label_column": 0}, "Check data.label_column"),
        ("a.jsonl", '{"text": "a", "label": NaN}', {}, "line 1 has no label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text":', {}, "line 2 is not a JSON object"),
    ],
)
def test_an_ambiguous_text_file_is_refused_with_its_cause(name, content, options, message):
    with pytest.raises(qat.QatError, match=message):
        texts(name, content, **options)
