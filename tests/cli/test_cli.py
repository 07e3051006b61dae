"""The command, in this process. Runs with several ranks are in test_launching.py."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from commands import SHORT, error_of, report_in
from PIL import Image
from wandb_log import history, records

import qat
from qat.cli.config.choices import builtin_choices
from qat.cli.config.schema import validated
from qat.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """The default run, through the real command."""
    cwd = tmp_path_factory.mktemp("digits")
    done = subprocess.run([Path(sys.executable).with_name("qat"), "train"], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = (cwd / "runs").iterdir()
    assert os.listdir(cwd) == ["runs"]
    return folder, done.stdout


def test_the_default_run_from_end_to_end(digits, capsys):
    folder, printed = digits
    report = report_in(folder / "export")
    accuracy = {variant: metrics["val/accuracy"] for variant, metrics in report["metrics"].items()}
    assert accuracy["int8"] >= max(0.97, accuracy["float"] - 0.01)
    assert report["ops"]["float"] == {}
    assert report["size_bytes"]["int8"] == (folder / "export/model.onnx").stat().st_size
    assert all(word in printed for word in ("float", "simulated", "int8", f"{accuracy['int8']:.4f}"))
    assert sorted(os.listdir(folder / "checkpoints")) == ["best.ckpt", "last.ckpt"]
    with next(folder.glob("logs/*/metrics.csv")).open() as log:
        assert {row["qat/fake_quant"] for row in csv.DictReader(log)} == {"", "0.0", "1.0"}

    shutil.copy(folder / "checkpoints/best.ckpt", "alone.ckpt")
    main(["convert", "checkpoint=alone.ckpt", "output=out/model.onnx"])
    assert report_in("out")["metrics"] == report["metrics"]
    capsys.readouterr()
    for file in ([], ["file=out/model.onnx"]):
        main(["evaluate", f"run_dir={folder}", *file])
        assert f"{accuracy['int8']:.4f}" in capsys.readouterr().out
    assert "holds another run" in error_of("train", f"run_dir={folder}")

    logged = records(folder)
    (run,) = (record.run for record in logged if record.HasField("run"))
    assert run.run_id == torch.load("alone.ckpt", weights_only=True)["qat_run"]["wandb_run_id"]
    config = {u.key or u.nested_key[0]: json.loads(u.value_json) for r in logged for u in r.config.update}
    assert config["trainer"] == yaml.safe_load((folder / "config.yaml").read_text())["trainer"]
    keys = {key.split(".")[0] for row in history(folder) for key in row}
    assert {"val/accuracy", "qat/fake_quant", "qat/plan", "export/comparison", "export/int8/val/accuracy"} <= keys
    (model,) = (record.artifact for record in logged if record.artifact.type == "model")
    assert {entry.path for entry in model.manifest.contents} == {"model.onnx", "report.json", "report.html"}


def test_help_imports_nothing_heavy():
    code = "import sys; from qat.cli.main import main\ntry: main(['--help'])\nfinally: print(sorted(sys.modules))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "fashion_mnist" in printed
    assert not any(f"'{name}'" in printed for name in ("torch", "hydra", "numpy"))


@pytest.mark.parametrize("choice", [f"{g}={o}" for g, options in builtin_choices().items() for o in options])
def test_every_recipe_and_option_composes(choice, capsys):
    main(["train", choice, "--cfg"])
    assert validated(yaml.safe_load(capsys.readouterr().out)).model["_target_"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_epoch=3", "Did you mean 'max_epochs'"),
        ("trainer.max_epochs=0", "max_epochs=0"),
        ("trainer.max_epochs=many", "max_epochs='many'"),
        ("trainer.devices=0", "devices=0"),
        ("trainer.strategy=deepspeed", "deepspeed is not supported"),
        ("recipie=digits", "Did you mean 'recipe'"),
        ("recipe=digit", "Did you mean 'digits'"),
        ("recipe=image_folder", "data.root has no value"),
        ("digits", "KEY=VALUE"),
        ("qconfig.weight_bits=9", "less than or equal to 8"),
        ("qconfig.modules.head={weight_bit:4}", "Did you mean 'weight_bits'"),
        ("qconfig.modules.haed=float", "Did you mean 'head'"),
        ("qconfig.target=intel", "'x86'"),
        ("schedule.quantise_at=1", "Did you mean 'quantize_at'"),
        ("schedule.quantize_at=-1", "quantize_at=-1"),
        ("data.batchsize=3", "Did you mean 'batch_size'"),
        ("data.batch_size=0", "batch_size must be 1 or more"),
        ("model.widht=3", "Did you mean 'width'"),
        ("model._target_=nowhere.Net", "cannot be imported"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("init_from=absent.ckpt", "no checkpoint file"),
        ("resume=true", "Add run_dir"),
    ],
)
def test_a_wrong_setting_is_named_without_a_traceback(override, message):
    assert message in error_of("train", "logger=csv", override)


def test_rules_come_from_yaml_and_the_command_line(capsys):
    Path("mine/qconfig").mkdir(parents=True)
    rules = {"weight_bits": 6, "modules": {"blocks": "float"}, "types": {"Linear": "dynamic"}}
    Path("mine/qconfig/mixed.yaml").write_text(yaml.safe_dump(rules))
    main(["plan", "qconfig=mixed", "--config-dir", "mine", "qconfig.modules.blocks.1.first.weight_bits=4"])
    lines = {line.split()[0]: line.split()[1:3] for line in capsys.readouterr().out.splitlines()}
    assert lines["stem.0:conv2d"] == ["int8", "-31..31"]
    assert lines["blocks.0.first.0:conv2d"][0] == "float"
    assert lines["blocks.1.first.0:conv2d"] == ["int8", "-8..7"]
    assert lines["head:linear"][0] == "dynamic"


def test_a_float_run_starts_a_quantized_one():
    main(["train", *SHORT, "qconfig=float", "run_dir=float"])
    main(["train", *SHORT, "init_from=float/checkpoints/last.ckpt", "optimizer.lr=0", "run_dir=int8"])
    heads = [torch.load(f"{run}/checkpoints/last.ckpt")["state_dict"]["model.head.weight"] for run in ("float", "int8")]
    assert torch.equal(*heads)
    assert not Path("float/export").exists()
    assert report_in("int8/export")["passed"]


def test_a_failed_check_exits_non_zero_and_keeps_the_checkpoint():
    assert "failed its check" in error_of("train", *SHORT, "model.width=32", "export.tolerance=0", "run_dir=a")
    assert Path("a/checkpoints/last.ckpt").exists()
    assert not Path("a/export/model.onnx").exists()


def test_a_resume_needs_only_the_folder_and_keeps_one_wandb_history():
    folder = "a run=1 [x]"
    main(["train", *SHORT[:-1], "export=none", "trainer.log_every_n_steps=1", f"run_dir={folder}"])
    shutil.move(folder, "moved")
    assert "another model" in error_of("train", "run_dir=moved", "resume=true", "model.width=16")
    assert "mapping" in error_of("train", "run_dir=moved", "resume=true", "qconfig.weight_bits=4")
    main(["train", "run_dir=moved", "resume=true", "trainer.max_epochs=3"])
    assert len({record.run.run_id for record in records("moved") if record.HasField("run")}) == 1
    assert [row["trainer/global_step"] for row in history("moved") if "train/loss" in row] == list(range(9))
    assert yaml.safe_load(Path("moved/config.yaml").read_text())["schedule"]["quantize_at"] == 1
    assert len(list(Path("moved").glob("logs/*/metrics.csv"))) >= 2

    last = Path("moved/checkpoints/last.ckpt")
    last.write_bytes(last.read_bytes()[:5000])
    assert "truncated" in error_of("train", "run_dir=moved", "resume=true")
    assert "no run to resume" in error_of("train", "run_dir=typo", "resume=true")


def test_a_folder_with_someone_elses_config_is_left_alone():
    Path("config.yaml").write_text("mine: true")
    assert "would overwrite" in error_of("train", "run_dir=.")
    assert os.listdir() == ["config.yaml"]


USER_CODE = """
import lightning, nets

class Data(lightning.LightningDataModule):
    def train_dataloader(self): return nets.loader()
    def val_dataloader(self): return nets.loader()
"""


@pytest.mark.parametrize("model", ["nets.Net", "nets.Lit"])
def test_own_code_runs_from_a_checkpoint_only_where_it_is_trusted(model, monkeypatch, tmp_path):
    Path("mine/recipes").mkdir(parents=True)
    Path("mine/user_code.py").write_text(USER_CODE)
    recipe = {"model": {"_target_": model}, "data": {"_target_": "user_code.Data"}, "trainer": {"max_epochs": 2}}
    Path("mine/recipes/own.yaml").write_text(yaml.safe_dump(recipe))
    main(["train", "--config-dir", "mine", "recipe=own", "logger=csv", "run_dir=a"])
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not path.endswith("mine")])
    del sys.modules["user_code"]
    main(["convert", "run_dir=a"])
    assert report_in(".")["metrics"] == report_in("a/export")["metrics"] != {}

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert f"asks to run {model}" in error_of("convert", "run_dir=a")
    main(["plan", "--config-dir", "mine", "run_dir=a", "trust_checkpoint=true"])


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_cannot_choose_code_to_run(nested):
    code = {"_target_": "os.mkdir", "path": "exploited"}
    model = {"_target_": "qat.tasks.models.SmallResNet", "width": code} if nested else code
    torch.save({"qat_run": {"config": {"model": model}}}, "evil.ckpt")
    assert "asks to run os.mkdir" in error_of("convert", "checkpoint=evil.ckpt")
    assert not Path("exploited").exists()


@pytest.mark.parametrize("model", ["model.name=squeezenet1_1", "model=timm model.name=test_resnet"])
def test_an_image_folder_trains_and_converts_without_its_data(model):
    for index in range(12):
        Path(f"images/class{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 36), 20 * index).save(f"images/class{index % 2}/{index}.png")
    settings = ["data.root=images", "data.image_size=32", "data.num_workers=0", "data.batch_size=4", "logger=csv"]
    settings += ["export.max_drop=null"]  # An untrained model's accuracy on two pictures of noise is a toss of a coin.
    main(
        [
            "train",
            "recipe=image_folder",
            *model.split(),
            "model.pretrained=false",
            *settings,
            "trainer.max_epochs=1",
            "run_dir=a",
        ]
    )
    assert report_in("a/export")["classes"] == ["class0", "class1"]
    shutil.rmtree("images")
    main(["convert", "run_dir=a"])
    x = torch.randn(3, 3, 32, 32)
    assert torch.equal(qat.load("model.onnx")(x), qat.load("a/export/model.onnx")(x))


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_the_text_recipe(scheme):
    import transformers

    vocabulary = {
        word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"])
    }
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("tiny")
    sizes = {"vocab_size": 8, "dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    # With the usual small weights, so narrow a model stays at chance for a number of steps that depends on the seed.
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes, initializer_range=0.2)).save_pretrained("tiny")
    rows = [f"{'film ' * (i % 5)}{word},{word}" for i in range(40) for word in ("good", "bad")]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    settings = ["optimizer.lr=0.01", "data.batch_size=8", "trainer.max_epochs=5", "logger=csv", f"qconfig={scheme}"]
    main(["train", "recipe=text", "model.name=tiny", "data.train=reviews.csv", *settings, "run_dir=a"])
    report = report_in("a/export")
    assert report["metrics"]["int8"]["val/accuracy"] == 1
    assert all(isinstance(size, str) for size in report["inputs"]["input_ids"])
