"""Named models get their own settings, and keep all their weights but the classifier's. No test uses the network."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy
import pytest
import soundfile
import timm
import torch
import torchvision
import transformers
import yaml
from lightning.pytorch import Trainer
from PIL import Image

import qat
from qat.tasks import models
from qat.tasks.audio import AudioFolder
from qat.tasks.classification import Classification
from qat.tasks.defaults import completed
from qat.tasks.image_folder import ImageFolder
from qat.tasks.small_images import Digits
from qat.tasks.text import TextFiles

IMAGES = {"_target_": "qat.tasks.image_folder.ImageFolder", "root": "images"}
TEXTS = {"_target_": "qat.tasks.text.TextFiles", "train": "a.csv", "tokenizer": "tiny"}


def complete(builder, name, data, **settings):
    """Returns the two sections' arguments."""
    sections = completed({"_target_": f"qat.tasks.models.{builder}", "name": name, **settings}, data)
    assert completed(*sections) == sections
    assert yaml.safe_load(yaml.safe_dump(list(sections))) == list(sections)
    return [{key: value for key, value in section.items() if key != "_target_"} for section in sections]


def test_other_targets_are_left_alone():
    assert completed({"_target_": "my.Net", "name": "resnet18"}, IMAGES)[1] == IMAGES
    assert completed({"_target_": "my.Net"}, None) == ({"_target_": "my.Net"}, None)


@pytest.mark.parametrize(
    ("name", "size", "resize", "interpolation"),
    [("resnet50", 224, 232, "bilinear"), ("efficientnet_b3", 300, 320, "bicubic"), ("vit_h_14", 518, 518, "bicubic")],
)
def test_torchvision_models_bring_their_preprocessing(name, size, resize, interpolation):
    model, data = complete("torchvision_model", name, IMAGES)
    steps = ImageFolder(**data).preprocessing()
    assert (steps["center_crop"], steps["resize_shorter_side"], steps["interpolation"]) == (size, resize, interpolation)
    assert model.get("options") == ({"image_size": 518} if name == "vit_h_14" else None)


def test_a_timm_model_sees_images_as_timm_prepares_them():
    _, data = complete("timm_model", "test_vit.r160_in1k", IMAGES)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(timm.create_model("test_vit.r160_in1k")))
    image = Image.effect_noise((300, 200), 60).convert("RGB")
    assert data["mean"] == [0.5] * 3
    torch.testing.assert_close(ImageFolder(**data).val_transform(image), theirs(image))


def test_the_users_size_wins_or_is_refused():
    model, data = complete("timm_model", "test_vit", {**IMAGES, "image_size": 32, "mean": [0, 0, 0]}, pretrained=False)
    assert (data["image_size"], data["mean"]) == (32, [0, 0, 0])
    assert models.timm_model(**model, num_classes=3)(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
    with pytest.raises(qat.QatError, match="only images of 224 pixels"):
        complete("torchvision_model", "vit_b_16", {**IMAGES, "image_size": 32})
    with pytest.raises(qat.QatError, match="img_size is 64"):
        complete("timm_model", "test_vit", {**IMAGES, "image_size": 32}, options={"img_size": 64})
    with pytest.raises(qat.QatError, match=r"Check model\.options"):
        complete("timm_model", "test_vit", IMAGES, options={"no_such_option": 1})


def serve_weights(monkeypatch, name, **options):
    monkeypatch.setenv("TORCH_HOME", "torch")
    state = torchvision.models.get_model(name, **options).state_dict()
    path = Path("torch/hub/checkpoints", Path(models.torchvision_weights(name).url).name)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    return state


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_googlenet_and_inception_keep_their_input_transform_and_train(monkeypatch, name):
    state = serve_weights(monkeypatch, name, init_weights=False)
    settings, _ = complete("torchvision_model", name, IMAGES)
    model = models.torchvision_model(**settings, num_classes=3)
    assert [key for key, value in model.state_dict().items() if not value.equal(state[key])] == ["fc.weight", "fc.bias"]
    rebuilt = models.torchvision_model(**settings, num_classes=3, pretrained=False)
    rebuilt.load_state_dict(model.state_dict())
    assert model.transform_input and rebuilt.transform_input
    task = Classification(model, torch.optim.SGD)
    task.log = lambda *args, **kwargs: None
    task.training_step((torch.randn(2, 3, 80, 80), torch.tensor([0, 2])), 0).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_only_torchvisions_classifier_may_be_replaced(monkeypatch):
    state = serve_weights(monkeypatch, "mnasnet0_5")
    assert models.torchvision_model("mnasnet0_5", 3).layers[0].weight.equal(state["layers.0.weight"])
    serve_weights(monkeypatch, "mobilenet_v2")
    with pytest.raises(qat.QatError, match="Only the classifier may differ"):
        models.torchvision_model("mobilenet_v2", 3, options={"width_mult": 0.5})


def test_only_timms_classifier_may_be_replaced():
    source = timm.create_model("test_vit")
    torch.save(source.state_dict(), "weights.pth")
    options = {"pretrained_cfg_overlay": {"file": "weights.pth"}}
    assert models.timm_model("test_vit", 3, options=options).pos_embed.equal(source.pos_embed)
    with pytest.raises(qat.QatError, match=r"blocks\.6.*Only the classifier may differ"):
        models.timm_model("test_vit", 3, options={**options, "depth": 7})


def save_decoder(with_tokenizer=True, **config):
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "bos_token_id": 2}
    config = transformers.LlamaConfig(**sizes, intermediate_size=8, max_position_embeddings=16, **config)
    transformers.LlamaModel(config).save_pretrained("tiny")
    if with_tokenizer:
        words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
        vocabulary = {word: i for i, word in enumerate(words)}
        inputs = ["input_ids", "attention_mask"]
        tokenizer = transformers.BertTokenizer(vocab=vocabulary, padding_side="left", model_input_names=inputs)
        tokenizer.save_pretrained("tiny")
    Path("a.csv").write_text("text,label\ngood,1\nbad film film,0\ngood film,1\nbad,0\n")


@pytest.mark.parametrize("config", [{"pad_token_id": 4}, {"eos_token_id": [3, 4]}])
def test_padding_does_not_change_a_decoders_answer(config):
    save_decoder(**config)
    settings, data = complete("huggingface_classifier", "tiny", TEXTS)
    model = models.huggingface_classifier(**settings, num_classes=2).eval()
    data = TextFiles(**data)
    data.setup("fit")
    samples = [(0, ["good"]), (0, ["bad film film"])]
    assert data.collate(samples)["input_ids"][0].tolist() == [2, 5, 3, 1, 1]
    torch.testing.assert_close(model(**data.collate(samples)).logits[:1], model(**data.collate(samples[:1])).logits)


def test_a_list_of_end_tokens_gives_its_first_for_padding():
    save_decoder(eos_token_id=[3, 4])
    assert models.huggingface_classifier("tiny", 2).config.pad_token_id == 3


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "gpt2", "t5", "llama", "xlm-roberta", "deberta-v2"])
def test_a_folder_without_tokenizer_files_is_refused(kind):
    transformers.AutoConfig.for_model(kind).save_pretrained("tiny")
    with pytest.raises(qat.QatError, match=r"set data\.tokenizer"):
        complete("huggingface_classifier", "tiny", TEXTS)


def test_texts_fit_the_models_positions():
    save_decoder()
    assert complete("huggingface_classifier", "tiny", TEXTS)[1]["max_length"] == 16
    with pytest.raises(qat.QatError, match="Use 16 or less"):
        complete("huggingface_classifier", "tiny", {**TEXTS, "max_length": 17})


@pytest.mark.parametrize("change", [{"intermediate_size": 16}, {"num_hidden_layers": 2}])
def test_only_a_hugging_face_classifier_may_be_replaced(change):
    save_decoder()
    path = Path("tiny/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(qat.QatError, match="Only the classifier may differ"):
        models.huggingface_classifier("tiny", 2)


@pytest.mark.slow
def test_workers_get_neither_the_data_module_nor_the_trainer(monkeypatch):
    save_decoder()
    for name in ("a/1", "a/2", "b/1", "b/2"):
        Path("files", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(f"files/{name}.png")
        soundfile.write(f"files/{name}.wav", numpy.zeros(800), 8000)
    for data in (Digits(), ImageFolder("files"), AudioFolder("files"), TextFiles("a.csv", "tiny")):
        data.setup("fit")
        loader = data.train_dataloader()
        assert type(data).__name__.encode() not in pickle.dumps((loader.dataset, loader.collate_fn))

    data = TextFiles("a.csv", "tiny", num_workers=1)
    monkeypatch.setattr(data, "_loader", partial(data._loader, multiprocessing_context="spawn"))
    task = Classification(models.huggingface_classifier("tiny", 2, pad_token_id=1), lambda p: torch.optim.SGD(p))
    trainer = Trainer(accelerator="cpu", devices=1, max_epochs=1, limit_val_batches=0, logger=False)
    trainer.fit(task, data)
    assert trainer.global_step == 1
    trainer.save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt", weights_only=True)["TextFiles"]["classes"] == ["0", "1"]
