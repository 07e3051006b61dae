"""Users' files, as they really come."""

import gzip
import json
import shutil
import struct
from pathlib import Path

import numpy
import pytest
from PIL import Image

import qat
from qat.support.errors import DataError
from qat.tasks.audio import AudioFolder
from qat.tasks.image_folder import ImageFolder
from qat.tasks.readers.images import read_image
from qat.tasks.small_images import Digits, FashionMNIST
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
        ("a.jsonl", '{"text": "a", "label": Infinity}', {}, "line 1 has no label"),
        ("a.jsonl", '{"text": "a", "label": 1, "Label": 2}', {}, "two fields called 'label'"),
        ("a.jsonl", '{"text": "a", "label": NaN}', {}, "line 1 has no label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text":', {}, "line 2 is not a JSON object"),
    ],
)
def test_an_ambiguous_text_file_is_refused_with_its_cause(name, content, options, message):
    with pytest.raises(qat.QatError, match=message):
        texts(name, content, **options)


def labels_of(*labels, name="a.csv", state=None):
    Path(name).write_text("text;label\n" + "".join(f"row {i};{label}\n" for i, label in enumerate(labels * 2)), "utf-8")
    data = TextFiles(name, "unused", val=name)
    if state:
        data.load_state_dict(state)
    data.read()
    return [data.classes[label] for label, _ in data.train_set[: len(labels)]]


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["1.1", "1.10", "1.0"], ["1.1", "1.10", "1.0"]),
        (["01", "1", "001"], ["01", "1", "001"]),
        (["1e3", "1000", "1_000", "inf"], ["1e3", "1000", "1_000", "inf"]),
        (["9007199254740993", "9007199254740992"], ["9007199254740993", "9007199254740992"]),
        (["\uff11", "1", "\u22121", "-1"], ["1", "1", "-1", "-1"]),
        (["+1", "1.00", "-1", "-1,0"], ["1", "1", "-1", "-1"]),
        (["café", "CAFE\u0301", "#1", "\u200b#1"], ["café", "café", "#1", "#1"]),
    ],
)
def test_labels_are_one_class_only_if_they_mean_the_same(written, classes):
    assert labels_of(*written) == classes


@pytest.mark.parametrize("label", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "Err:502"])
def test_a_spreadsheet_error_is_no_class(label):
    with pytest.raises(qat.QatError, match="line 4 has the spreadsheet error"):
        labels_of("a", "b", label)


@pytest.mark.parametrize("labels", [("1", "1.0", "1.1"), ("1", "1.000", "2")])
def test_labels_that_may_be_one_class_or_two_are_refused(labels):
    with pytest.raises(qat.QatError, match=r"line 3 has the label '1\.0+', and line 2 has '1'"):
        labels_of(*labels)


def test_a_label_on_one_row_only_is_pointed_out():
    with pytest.warns(UserWarning, match="only line 8 has the label '3'"):
        texts("a.csv", CLEAN + "more,1\nless,0\nTotal,3\n")


def test_json_numbers_keep_their_spelling():
    lines = '{"text": "a", "label": 1.1}\n{"text": "b", "label": 1.10}'
    assert texts("a.jsonl", lines) == [(0, ["a"]), (1, ["b"])]


def test_a_column_name_with_decomposed_accents():
    assert texts("a.csv", CLEAN.replace("text", "Gro\u0308ße"), text_column="Größe") == EXPECTED


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('"a\tb"\t1\n"So" it is\t0\n', ["a b", '"So" it is']),
        ('"a\t""b"""\t1\n"c\td"\t0\n', ['a "b"', "c d"]),
        ('"a\tb\nc"\t1\nd\t0\n', ["a b c", "d"]),
        ('"a\nb"\t1\nd\t0\n', ["a b", "d"]),
        ('"opens\t1\ncloses"\t0\nc\t1\n', ['"opens', 'closes"', "c"]),
    ],
)
@pytest.mark.parametrize("header", ["text\tlabel\n", ""])
def test_quotes_in_a_tsv(rows, expected, header):
    columns = {} if header else {"text_column": 0, "label_column": 1}
    samples = texts("a.tsv", header + rows, **columns)
    assert samples == [(1 - i % 2, [text]) for i, text in enumerate(expected)]


RAMP = numpy.tile(numpy.linspace(0, 1, 16), (16, 1))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.pgm", (RAMP * 65535).astype("uint16")),
        ("a.png", (RAMP * 255).round().astype("uint16")),
        ("a.tif", (RAMP * 65535).astype(">u2")),
        ("a.tif", (RAMP * 65535).astype("int32")),
        ("a.tif", (RAMP * 2e9).astype("int32")),
        ("a.tif", (RAMP * 2000 - 1000).astype("int32")),
        ("a.tif", RAMP.astype("float32")),
        ("a.tif", (RAMP * 255).astype("float32")),
        ("a.tif", (RAMP * 1e-3).astype("float32")),
    ],
)
def test_deep_images_give_the_picture(name, pixels):
    Image.fromarray(pixels).save(name)
    numpy.testing.assert_allclose(numpy.asarray(read_image(Path(name)))[..., 1], RAMP * 255, atol=1)


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_image_stays_visible(mode, ink):
    strokes = numpy.eye(8, dtype="uint8")
    if mode == "P":
        image = Image.frombytes("P", (8, 8), strokes.tobytes())
        image.putpalette([ink] * 6)
        image.save("a.png", transparency=0)
    else:
        Image.fromarray(numpy.dstack([numpy.full_like(strokes, ink), strokes * 255])).convert(mode).save("a.png")
    assert (numpy.asarray(read_image(Path("a.png")))[..., 0] == numpy.where(strokes, ink, 255 - ink)).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "bmp", "tif", "webp", "ppm", "qoi"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5])
def test_a_truncated_image_is_named_in_one_line(suffix, kept):
    path = Path(f"cut.{suffix}")
    Image.effect_noise((40, 40), 60).convert("RGB").save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DataError, match=rf"^cut\.{suffix} is not a readable image .*replace it\.$"):
        read_image(path)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("training_set", "test_set"),
        ("training_set/training_set", "test_set/test_set"),
        ("TrainImages", "Validation Data"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("train", "dev"),
        ("Training", "Testing"),
    ],
)
def test_other_names_for_the_two_sets(train, val):
    save_images(f"images/{train}/cat/a.png", f"images/{train}/dog/a.png", f"images/{val}/dog/b.png")
    data = folder()
    assert (data.classes, data.val_set.samples) == (["cat", "dog"], [(Path(f"images/{val}/dog/b.png"), 1)])


def test_classes_may_be_named_like_sets():
    classes = ["blood_test", "steam_train", "test", "train"]
    save_images(*(f"images/{name}/{i}.png" for name in classes for i in range(2)))
    assert folder().classes == classes


@pytest.mark.parametrize(
    ("files", "message"),
    [(["train/a.png", "test/a.png"], "no class folders"), (["learn/a/a.png", "val/a/a.png"], "no train folder")],
)
def test_sets_never_become_classes(files, message):
    save_images(*(f"images/{file}" for file in files))
    with pytest.raises(qat.QatError, match=message):
        folder()


def two_classes(count=10):
    save_images(*(f"images/{name}/{i}.png" for name in ("cat", "dog") for i in range(count)))


def all_samples(data):
    return data.train_set.samples + data.val_set.samples


def test_no_image_is_dropped_in_silence():
    two_classes()
    Path("images/cat/photo.HEIC").touch()
    with pytest.raises(qat.QatError, match=r"photo\.HEIC.*Convert them to JPEG"):
        folder()
    save_images("images/cat/photo.jpg", "images/cat/scan.tga", "images/loose.png")
    Path("images/dog/download").touch()
    with pytest.warns(UserWarning, match="loose.png"), pytest.warns(UserWarning, match="download"):
        assert len(all_samples(folder())) == 22


def test_linked_folders_are_followed_but_not_in_circles():
    two_classes()
    save_images("elsewhere/a.png")
    Path("images/cat/more").symlink_to("../../elsewhere")
    Path("images/cat/up").symlink_to("..")
    Path("elsewhere/back").symlink_to("../images/cat")
    samples = all_samples(folder())
    assert len(samples) == 21
    assert (Path("images/cat/more/a.png"), 0) in samples


def test_class_folders_with_composed_and_decomposed_accents_are_one():
    save_images("images/train/café/a.png", "images/train/cafe\u0301/b.png", "images/train/tea/a.png")
    save_images("images/val/Cafe\u0301/a.png")
    data = folder()
    assert (data.classes, [label for _, label in all_samples(data)]) == (["café", "tea"], [0, 0, 1, 0])


def restored(state, set_up_first=False):
    data = ImageFolder("images", image_size=8)
    if set_up_first:
        data.setup("fit")
    data.load_state_dict(state)
    data.setup("fit")
    data.load_state_dict(state)
    return data


@pytest.mark.parametrize("set_up_first", [False, True])
def test_labels_follow_the_checkpoint(set_up_first):
    two_classes()
    save_images(*(f"images/ant/{i}.png" for i in range(10)))
    state = json.loads(json.dumps(folder().state_dict()))
    shutil.rmtree("images/ant")
    data = restored(state, set_up_first)
    assert data.state_dict() == state
    assert {(path.parent.name, label) for path, label in all_samples(data)} == {("cat", 1), ("dog", 2)}
    Path("images/cat").rename("images/kitten")
    with pytest.raises(DataError, match=r"class 'kitten'.*old name"):
        restored(state, set_up_first)


def test_text_labels_follow_the_checkpoint():
    state = {"version": 2, "classes": ["c", "1.0", "1.1"], "num_classes": 3, "pinned": None}
    assert labels_of("1", "C", state=state) == ["1.0", "c"]
    with pytest.raises(DataError, match="class 'd'"):
        labels_of("c", "d", state=state)


@pytest.mark.parametrize("data", [ImageFolder("gone"), AudioFolder("gone"), TextFiles("gone", "gone"), Digits()])
def test_a_report_needs_only_the_state(data):
    data.load_state_dict({"version": 1, "classes": None, "num_classes": 2})
    assert (data.num_classes, list(data.report_entries)) == (2, ["preprocessing"])
    data.load_state_dict({"version": 2, "classes": ["b", "a"], "num_classes": 2, "pinned": {}})
    assert data.report_entries["classes"] == ["b", "a"]


def test_one_more_image_moves_no_other():
    two_classes(30)
    before = folder()
    save_images("images/cat/00.png")
    assert set(folder().val_set.samples) - {(Path("images/cat/00.png"), 0)} == set(before.val_set.samples)


def test_more_rows_in_another_order_move_no_text():
    def held(numbers):
        Path("a.csv").write_text("text,label\n" + "".join(f"row {i},{i % 2}\n" for i in numbers))
        data = TextFiles("a.csv", "unused")
        data.read()
        return {text for _, (text,) in data.val_set}

    assert held(range(100, -1, -1)) - {"row 100"} == held(range(100))


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_a_small_folder_gets_both_sets_for_good(share):
    two_classes(2)
    first = folder(val_share=share)
    assert {label for _, label in first.train_set.samples} == {0, 1}
    assert first.val_set.samples
    two_classes(30)
    later = ImageFolder("images", val_share=share)
    later.load_state_dict(first.state_dict())
    later.setup("fit")
    assert set(first.val_set.samples) <= set(later.val_set.samples)
    assert set(first.train_set.samples) <= set(later.train_set.samples)


@pytest.mark.parametrize("classes", [None, ["cat", "dog"]])
def test_a_run_of_the_first_release_keeps_its_split(classes):
    two_classes()
    save_images("images/cat/unseen.tga")
    with pytest.warns(UserWarning, match="unseen.tga"):
        data = restored(restored({"version": 1, "classes": classes, "num_classes": 2}).state_dict())
    assert [f"{path.parent.name}{path.stem}" for path, _ in data.val_set.samples] == ["cat7", "cat8", "dog0", "dog4"]
    with pytest.raises(DataError, match="has 2 classes, and the checkpoint was trained on 3"):
        restored({"version": 1, "classes": None, "num_classes": 3})


def test_a_run_of_the_first_release_keeps_its_labels():
    state = {"version": 1, "classes": None, "num_classes": 3}
    assert labels_of("1.10", "1.1", "01", "#N/A", state=state) == ["1.1", "1.1", "1", "#n/a"]


def test_a_share_beside_a_validation_set_is_refused():
    save_images("images/train/a/a.png", "images/train/b/b.png", "images/val/a/a.png")
    with pytest.raises(qat.QatError, match="val_share has no effect"):
        folder(val_share=0.2)
    with pytest.raises(qat.QatError, match="val_share has no effect"):
        texts("a.csv", CLEAN, val_share=0.1)
