"""Settings never lie: each key takes effect or is refused, and `config.yaml` says what ran."""

import csv
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
import yaml
from commands import SHORT, config_in, contents, error_of, report_in
from filelock import FileLock
from PIL import Image
from pydantic import BaseModel
from wandb_log import records

from qat.cli.config.choices import COMMANDS
from qat.cli.config.schema import Config
from qat.cli.main import main
from qat.config.qconfig import PARTS

pytestmark = pytest.mark.slow

QUICK = [*SHORT, "export.runtimes=onnxruntime", "schedule.calibration_steps=2"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a quantized run `a` and a float run `f`."""
    folder = tmp_path_factory.mktemp("runs")
    main(["train", *QUICK, f"run_dir={folder / 'a'}"])
    main(["train", *SHORT, "qconfig=float", f"run_dir={folder / 'f'}"])
    return folder


@pytest.fixture
def runs(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)


def keys_of(section=Config, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


#: For each key of the schema, an override that changes it.
CHANGES = dict(
    each.split(" ", 1) if " " in each else (each.partition("=")[0], each)
    for each in [
        *("model model.dropout=0.5", "data data.batch_size=32", "task task.label_smoothing=0.1"),
        *("optimizer optimizer.lr=0.01", "trainer trainer.gradient_clip_val=0.01", "distill=0.5", "seed=1"),
        *("init_from=f/checkpoints/last.ckpt", "checkpoint_every_n_steps=1", "compile=true", "run_dir=other"),
        *(
            "resume=auto",
            "checkpoint=f/checkpoints/last.ckpt",
            "output=other.onnx",
            "budget=0.5",
            "file=a/export/model.onnx",
        ),
        *("trust_checkpoint=true", "format_version=1", "choices=[a]"),
        *(f"qconfig.{part} qconfig.{part}.activation_bits=12" for part in PARTS),
        *("qconfig.activation_bits=6", "qconfig.observer=min_max", "qconfig.momentum=0.5", "qconfig.symmetric=true"),
        *(
            "qconfig.fixed_range=[0,4]",
            "qconfig.calibration=min_max",
            "qconfig.equalize=false",
            "qconfig.scheme=dynamic",
        ),
        *(
            "qconfig.weight_bits=5",
            "qconfig.per_channel=false",
            "qconfig.group_size=4",
            "qconfig.weight_observer=min_max",
        ),
        *(
            "qconfig.correct_bias=false",
            "qconfig.tune_rounding=false",
            "qconfig.split_gates=true",
            "qconfig.target=arm",
            "qconfig.runtime=openvino",
        ),
        *(
            "qconfig.types qconfig.types.Linear=float",
            "qconfig.patterns qconfig.patterns.stem=float",
            "qconfig.only=head",
        ),
        "qconfig.modules qconfig.modules.head=float",
        "qconfig.calls qconfig.calls=[{module:blocks.0,type:add,index:0,qconfig:float}]",
        *(
            "schedule.quantize_at=0",
            "schedule.freeze_bn_at=1",
            "schedule.freeze_observers_at=1",
            "schedule.float_share=0.1",
        ),
        *("schedule.calibration_steps=1", "schedule.events=[{step:4,observe:false}]", "schedule.reestimate_bn=true"),
        *("schedule.freeze_oscillations=true", "logger.wandb=offline", "logger.project=p", "logger.entity=e"),
        *("logger.name=n", "logger.tags=[t]", "export.enabled=false", "export.format=pt2", "export.runtimes=openvino"),
        *("export.tolerance=0.3", "export.metric_tolerance=0.3", "export.max_drop=0.3", "export.max_samples=50"),
        *("samples=other.npz", "steps=3", "learning_rate=0.1", "batch_size=3", "calibration_samples=3"),
        *("preprocess=torch.as_tensor", "text_column=0", "max_length=9", "encoding=utf-16", "export.generate=true"),
        *("export.monitor=val/loss", "export.mode=min", "export.step_tolerance=0.3", "export.max_error=0.3"),
    ]
)
#: The command lines that each change is added to.
STARTS = {
    "train": ["train", *QUICK, "run_dir=new"],
    "resume": ["train", "run_dir=a", "resume=true", "trainer.max_epochs=3"],
    **{command: [command, "run_dir=a"] for command in COMMANDS if command not in ("train", "quantize")},
    "quantize": ["quantize", "model=small_resnet", "model.width=8", "samples=x.npz"],
    "convert a float run": ["convert", "run_dir=f", "schedule.calibration_steps=2"],
    "evaluate a file": ["evaluate", "run_dir=a", "file=a/export/model.onnx"],
}


class Reached(BaseException):
    """Ends a command where its real work would begin, with everything that this work would get."""


def described(value, depth=6):
    """A value as plain data. Objects show their attributes."""
    if isinstance(value, torch.Tensor):
        return value.detach().double().sum().item()
    if isinstance(value, torch.utils.data.DataLoader):
        return value.batch_size
    if isinstance(value, torch.nn.Module):
        compiled = any(module._compiled_call_impl for module in value.modules())
        plain = {key: each for key, each in vars(value).items() if isinstance(each, int | float | str)}
        optimizer = getattr(value, "make_optimizer", None)
        plans = [repr(vars(module)["_qat"].plan) for module in value.modules() if "_qat" in vars(module)]
        return repr(value), described(dict(value.state_dict())), compiled, plain, optimizer and optimizer.args, plans
    if isinstance(value, dict):
        return {str(key): described(each, depth - 1) for key, each in value.items()} if depth else None
    if isinstance(value, list | tuple):
        return [described(each, depth - 1) for each in value] if depth else None
    if getattr(value, "__closure__", None):
        return described([cell.cell_contents for cell in value.__closure__], min(depth, 2))
    if type(value).__module__.startswith("qat.") and not type(value).__module__.startswith(
        ("qat.cli.config.job", "qat.cli.config.schema")
    ):
        return described(vars(value), depth)
    return repr(value) if isinstance(value, int | float | str | Path | None) else type(value).__name__


@pytest.fixture
def stopped_before_the_work(monkeypatch):
    from qat.cli.build.data import OnceDataIsSetUp
    from qat.cli.commands import convert, evaluate, opening, plan
    from qat.cli.run import fit
    from qat.cli.run.record import RunRecord

    def in_training(trainer, built, data, resumed, folder):
        # The record only repeats the config, so it proves nothing.
        callbacks = [each for each in trainer.callbacks if not isinstance(each, RunRecord | OnceDataIsSetUp)]
        settings = trainer.gradient_clip_val, [getattr(each, "_wandb_init", {}) | {"id": 0} for each in trainer.loggers]
        raise Reached(described([callbacks, settings, built.module, data, folder]))

    def in_export(job, place, *rest):
        raise Reached(described([job, place]))

    def in_scoring(opened, path):
        limits = opened.config.export
        raise Reached(
            described(
                [
                    opened.built.module,
                    opened.data,
                    path,
                    limits.runtimes,
                    limits.tolerance,
                    limits.max_samples,
                    limits.step_tolerance,
                ]
            )
        )

    def in_analysis(opened):
        raise Reached(
            described(
                [
                    opened.export(),
                    opened.config.file_format,
                    opened.config.budget,
                    opened.config.output,
                    len(opened.training_steps()),
                ]
            )
        )

    def in_description(module):
        raise Reached(described(module))

    def in_quantization(*arguments):
        raise Reached(described(arguments))

    monkeypatch.setattr("qat.pretrained.quantize.Quantization.run", in_quantization)
    monkeypatch.setattr(fit, "_run", in_training)
    monkeypatch.setattr(convert, "export_explained", in_export)
    monkeypatch.setattr(opening, "write_and_check", in_export)
    monkeypatch.setattr(evaluate, "_scores_of_file", in_scoring)
    monkeypatch.setattr(plan, "describe", in_description)
    scratch_report = opening.Opened.scratch_report
    monkeypatch.setattr(
        opening.Opened,
        "scratch_report",
        lambda opened: (in_analysis if opened.job.command == "analyze" else scratch_report)(opened),
    )


def outcome(arguments):
    try:
        main(arguments)
    except Reached as reached:
        return reached.args[0]
    except SystemExit as stop:
        assert str(stop).startswith("error: ")
        return "refused"


#: Tests of their own show these: they act only where there is something to resume or to trust, or on the data alone.
SHOWN_ELSEWHERE = {
    ("train", "resume"), ("resume", "resume"), ("plan", "data"), ("evaluate a file", "file"),
    *((start, "trust_checkpoint") for start in STARTS if start not in ("train", "resume")),
}  # fmt: skip


@pytest.mark.parametrize("start", STARTS)
def test_each_key_of_the_schema_changes_the_work_or_is_refused(start, runs, stopped_before_the_work):
    assert sorted(CHANGES) == sorted(keys_of())
    usual = outcome(STARTS[start])
    assert usual != "refused"
    assert outcome(STARTS[start]) == usual, "the comparison must not find differences where there are none"
    ignored = [key for key, change in CHANGES.items() if outcome([*STARTS[start], change]) == usual]
    assert [key for key in ignored if (start, key) not in SHOWN_ELSEWHERE] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("qconfig=float schedule.quantize_at=1", "schedule.quantize_at has no effect.*in float"),
        ("qconfig=float qconfig.weight_bits=4", "qconfig.weight_bits has no effect"),
        ("qconfig=dynamic qconfig.activation_bits=4", "qconfig.activation_bits has no effect.*dynamic"),
        ("qconfig.modules.head={scheme:weight_only,symmetric:true}", "head.symmetric has no effect"),
        ("export=none export.max_drop=0.1", "export.max_drop has no effect"),
        ("schedule.quantize_at=1 schedule.float_share=0.2", "float_share has no effect"),
        ("model=custom model._target_=nets.Lit optimizer.lr=1", "Lit configures its own optimizer"),
        ("model=custom model._target_=nets.Lit task.label_smoothing=0.1", "task.label_smoothing has no effect"),
        ("model=custom model._target_=nets.Lit export.mode=min", "no metric is monitored"),
        ("hydra.run.dir=x", "hydra.run.dir has no effect"),
        ("hydra/launcher=submitit_local", "Add --multirun"),
        ("optimizer.lr=0.1,0.2", "Add --multirun"),
    ],
)
def test_a_key_that_other_settings_make_pointless_is_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", "logger=csv", *arguments.split()])


def last(folder):
    return torch.load(Path(folder, "checkpoints/last.ckpt"))


def test_a_resume_applies_new_optimizer_settings(runs):
    main(
        [
            "train",
            "run_dir=a",
            "resume=true",
            "trainer.max_epochs=3",
            "optimizer.lr=0.5",
            "optimizer.weight_decay=0.2",
            "task.lr_decay=none",
            "export=none",
        ]
    )
    (group,) = last("a")["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["weight_decay"]) == (0.5, 0.2)
    assert config_in("a")["optimizer"]["lr"] == 0.5
    before = last("a")["state_dict"]["model.head.weight"]
    main(["train", "run_dir=a", "resume=true", "trainer.max_epochs=4", "optimizer.lr=0"])
    assert torch.equal(last("a")["state_dict"]["model.head.weight"], before)


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "data.batch_size=32",
        "optimizer=sgd",
        "qconfig=float",
        "recipe=audio",
        "export.monitor=val/loss",
        "trainer.limit_val_batches=0",
        "trainer.accumulate_grad_batches=4",
    ],
)
def test_a_refused_resume_changes_nothing(change, runs):
    before = contents("a")
    assert change.partition("=")[0] in error_of("train", "run_dir=a", "resume=true", "trainer.max_epochs=3", change)
    assert contents("a") == before


def test_a_finished_run_takes_no_training_setting_and_an_edited_config_counts_as_a_change(runs):
    before = contents("a")
    assert "the run has ended" in error_of("train", "run_dir=a", "resume=true", "optimizer.lr=0.5")
    assert contents("a") == before
    Path("a/config.yaml").write_text(yaml.safe_dump({**config_in("a"), "seed": 5}))
    assert "seed cannot change" in error_of("train", "run_dir=a", "resume=true", "trainer.max_epochs=3")
    Path("a/config.yaml").write_text("")
    assert "holds no config" in error_of("train", "run_dir=a", "resume=true")


def test_without_its_last_checkpoint_a_run_carries_on_from_its_best_or_is_refused(runs):
    Path("a/checkpoints/last.ckpt").unlink()
    best = torch.load("a/checkpoints/best.ckpt")
    main(["train", "run_dir=a", "resume=true", "trainer.max_epochs=3", "optimizer.lr=0", "export=none"])
    assert torch.equal(last("a")["state_dict"]["model.head.weight"], best["state_dict"]["model.head.weight"])
    shutil.rmtree("a/checkpoints")
    before = contents("a")
    assert "has lost its last.ckpt" in error_of("train", "run_dir=a", "resume=true")
    assert contents("a") == before


def test_a_home_folder_that_the_shell_did_not_expand(runs, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    main(["train", "run_dir=~/a", "resume=true", "trainer.max_epochs=3", "export=none"])
    assert (config_in("a")["model"]["width"], last("a")["global_step"]) == (8, 9)
    assert not Path("~").exists()


def test_a_run_that_waited_for_the_folder_does_not_overwrite_the_one_that_had_it(runs):
    os.rename("a/checkpoints", "aside")
    shutil.rmtree("a/export")
    held, before = threading.Event(), Path("a/config.yaml").read_bytes()

    def finish_the_other_run():
        with FileLock("a/.lock"):
            held.set()
            time.sleep(1.5)
            os.rename("aside", "a/checkpoints")

    (other := threading.Thread(target=finish_the_other_run)).start()
    held.wait()
    assert "holds another run" in error_of("train", *SHORT, "run_dir=a")
    other.join()
    assert Path("a/config.yaml").read_bytes() == before


def test_convert_leaves_other_peoples_files_alone(runs):
    for name in ("report.json", "model.onnx"):
        Path(name).write_text("mine")
        assert "would be overwritten" in error_of("convert", "run_dir=a")
        assert Path(name).read_text() == "mine"
        Path(name).unlink()


def test_convert_applies_a_qconfig_to_a_float_run(runs, capsys):
    main(
        [
            "convert",
            "run_dir=f",
            "qconfig.weight_bits=4",
            "qconfig.target=arm",
            "export.max_drop=null",
            "export.runtimes=onnxruntime",
        ]
    )
    import onnx

    assert onnx.TensorProto.INT4 in {each.data_type for each in onnx.load("model.onnx").graph.initializer}
    assert report_in(".")["target"] == "arm"
    assert "made from other weights" in error_of("evaluate", "run_dir=a", "file=model.onnx")


def test_evaluate_refuses_a_file_of_another_model_that_names_no_weights(runs):
    import onnx

    main(["train", *QUICK, "seed=1", "run_dir=b"])
    model = onnx.load("b/export/model.onnx")
    (entry,) = (each for each in model.metadata_props if each.key == "qat")
    entry.value = json.dumps({key: value for key, value in json.loads(entry.value).items() if key != "weights"})
    onnx.save(model, "other.onnx")
    assert "away from that model's" in error_of("evaluate", "run_dir=a", "file=other.onnx")


def composed(capsys, *arguments):
    main(["train", *arguments, "--cfg"])
    return yaml.safe_load(capsys.readouterr().out)


def test_recipes_are_read_as_hydra_reads_yaml(capsys):
    Path("mine [1]/recipes").mkdir(parents=True)
    for name, text in {"small": "optimizer:\n  lr: 1e-3\n", "empty": "", "list": "- a", "cut": "a: [1"}.items():
        Path(f"mine [1]/recipes/{name}.yaml").write_text(text)
    assert composed(capsys, "--config-dir", "mine [1]", "recipe=small")["optimizer"]["lr"] == 0.001
    for name in ("empty", "list", "cut"):
        assert f"{name}.yaml is no recipe" in error_of("train", "--config-dir", "mine [1]", f"recipe={name}")


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("data.text_column", "Größe"),
        ("data.label_column", "label (final)"),
        ("data.train", "my data/[2024] it's, (new).csv"),
        ("model.name", "models/my model (v2)"),
        ("model.weights", "C:\\my models\\a=b [x].pt"),
        ("logger.name", "007"),
    ],
)
def test_a_text_arrives_as_it_was_typed(key, text, capsys):
    section, name = key.split(".")
    assert composed(capsys, "recipe=text", f"{key}={text}")[section][name] == text


def test_a_module_with_any_name_takes_a_rule(capsys):
    code = "from torch import nn\nimport collections\n"
    code += "net = lambda: nn.Sequential(collections.OrderedDict(a=nn.Flatten(), größe=nn.Linear(64, 10)))"
    Path("own.py").write_text(code, "utf-8")
    main(["plan", "model=custom", "model._target_=own.net", "qconfig.modules.größe.weight_bits=4"])
    assert "-8..7" in capsys.readouterr().out


OWN_DATA = """
import lightning, nets, torch
from pathlib import Path

class Data(lightning.LightningDataModule):
    def __init__(self, token, again=None):
        super().__init__()
        assert token == "s3cr3t" and again in (None, "Bearer s3cr3t")
    def train_dataloader(self): return nets.loader()
    def val_dataloader(self): return nets.loader()
"""


def test_a_secret_from_the_environment_stays_a_reference(monkeypatch, tmp_path):
    Path("secret_data.py").write_text(OWN_DATA)
    Path("recipes").mkdir()
    data = {"_target_": "secret_data.Data", "token": "${oc.env:TOKEN}", "again": "Bearer ${data.token}"}
    Path("recipes/own.yaml").write_text(yaml.safe_dump({"model": {"_target_": "nets.Net"}, "data": data}))
    monkeypatch.setenv("TOKEN", "s3cr3t")
    main(["train", "--config-dir", ".", "recipe=own", "trainer.max_epochs=1", "export=none", "run_dir=a"])
    main(["train", "run_dir=a", "resume=true", "trainer.max_epochs=2"])
    assert [path for path, content in contents("a").items() if b"s3cr3t" in content] == []
    assert config_in("a")["data"] == {**data, "again": "Bearer ${oc.env:TOKEN}"}
    assert any("${oc.env:TOKEN}" in update.value_json for record in records("a") for update in record.config.update)
    monkeypatch.delenv("TOKEN")
    main(["plan", "run_dir=a"])
    assert "TOKEN" in error_of("evaluate", "run_dir=a")


def test_a_checkpoint_cannot_read_the_environment(runs):
    checkpoint = last("a")
    checkpoint["qat_run"]["config"]["model"]["width"] = "${oc.env:HOME}"
    torch.save(checkpoint, "prying.ckpt")
    assert "asks to run ${oc.env:HOME}" in error_of("plan", "checkpoint=prying.ckpt")


ODD_NAMES = """
import nets

class Odd(nets.Lit):
    def validation_step(self, batch, batch_idx):
        self(batch[0])
        self.log_dict({"=1+1": 1.0, "a\\x1b[2J": 2.0}, prog_bar=True)

    train_dataloader = val_dataloader = lambda self: nets.loader()
"""


def test_metric_names_stay_text(capsys):
    Path("odd.py").write_text(ODD_NAMES)
    main(
        [
            "train",
            "model=custom",
            "model._target_=odd.Odd",
            "data=none",
            "trainer.max_epochs=1",
            "logger=csv",
            "run_dir=a",
        ]
    )
    with next(Path("a").glob("logs/*/metrics.csv")).open() as log:
        assert {"'=1+1", "a\\x1b[2J"} <= set(next(csv.reader(log)))
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "a\\x1b[2J" in printed


def write_images(*classes):
    for label, name in enumerate(classes):
        Path("images", name).mkdir(parents=True)
        for index in range(10):
            Image.new("L", (12, 12), 100 * label + index).save(f"images/{name}/{index}.png")


IMAGES = ["recipe=image_folder", "model=small_resnet", "data.root=images", "data.image_size=8", "data.batch_size=4"]


def test_classes_and_preprocessing_come_from_the_checkpoint():
    write_images("b", "c", "d")
    main(["train", *IMAGES, *QUICK, "data.num_workers=0", "data.mean=[0,0,0]", "run_dir=a"])
    stored = {key: report_in("a/export")[key] for key in ("classes", "preprocessing")}
    shutil.copy("a/checkpoints/best.ckpt", "alone.ckpt")
    shutil.rmtree("images/b")
    main(["convert", "checkpoint=alone.ckpt", "data=image_folder", "export.max_drop=null"])
    assert stored["classes"] == ["b", "c", "d"]
    assert report_in(".").items() >= stored.items()
    os.rename("images/d", "images/a")
    assert "class 'a', which the checkpoint was not trained on" in error_of("convert", "checkpoint=alone.ckpt")
    shutil.rmtree("images")
    main(["convert", "checkpoint=alone.ckpt"])
    assert report_in(".").items() >= stored.items()


def test_a_truncated_image_in_a_worker_is_one_line():
    write_images("a", "b")
    Image.effect_noise((40, 40), 50).save("whole.png")
    Path("images/val/a").mkdir(parents=True)
    shutil.copytree("images/a", "images/train/a")
    shutil.move("images/b", "images/train/b")
    Path("images/val/a/cut.png").write_bytes(Path("whole.png").read_bytes()[:400])
    shutil.rmtree("images/a")
    message = error_of("train", *IMAGES, *SHORT, "export=none", "data.num_workers=1")
    assert message.startswith("error: images/val/a/cut.png is not a readable image")
    assert "Traceback" not in message


def test_a_sweep_ends_with_a_table_of_its_jobs_and_then_with_a_failed_ones_error(capsys):
    os.environ["COLUMNS"] = "200"
    swept = ["qconfig.modules.head.weight_bits=4,9", "trainer.max_epochs=1"]
    assert "weight_bits=9" in error_of("train", "-m", *QUICK, *swept, "run_dir=s")
    header, _, first, second = (line.split() for line in capsys.readouterr().out.strip().splitlines()[-4:])
    accuracy = report_in("s/0/export")["metrics"]["int8"]["val/accuracy"]
    assert header == ["val/accuracy", "val/loss", "size", "ms", "result"]
    assert first[:3] == ["0:", "qconfig.modules.head.weight_bits=4", f"{accuracy:.4f}"]
    assert second == ["1:", "qconfig.modules.head.weight_bits=9", "failed"]


def test_a_resumed_sweep_does_not_give_one_job_anothers_run():
    sweep = ["train", "-m", *SHORT, "qconfig=float", "run_dir=s", "resume=auto"]
    main([*sweep, "optimizer.lr=0.03,0.001"])
    before = contents("s/0"), contents("s/1")
    assert "holds a run with another optimizer.lr" in error_of(*sweep, "trainer.max_epochs=3", "optimizer.lr=0.1,0.03")
    assert (contents("s/0"), contents("s/1")) == before
    main([*sweep, "trainer.max_epochs=3", "optimizer.lr=0.03,0.001,0.1"])
    assert [last(f"s/{job}")["global_step"] for job in range(3)] == [9, 9, 9]


OWN_MODULE = """
import nets, torch
from torch.utils.data import DataLoader

class Own(nets.Lit):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def forward(self, x):
        return self.net(x) / self.temperature

    def setup(self, stage):
        self.parts = torch.utils.data.random_split(nets.loader(64, scale=50).dataset, [48, 16])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 50, batch[1]

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()

    def on_train_start(self):
        self.temperature = 4.0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint):
        self.temperature = checkpoint["temperature"]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 8)
"""


@pytest.mark.parametrize("scheme", ["auto", "float"])
def test_a_checkpoint_opens_with_the_modules_own_split_hooks_and_step(scheme):
    Path("own_module.py").write_text(OWN_MODULE)
    own = ["model=custom", "model._target_=own_module.Own", "data=none", "trainer.max_epochs=2", "logger=csv"]
    main(["train", *own, f"qconfig={scheme}", "run_dir=a"])
    main(["convert", "run_dir=a"])
    with next(Path("a").glob("logs/*/metrics.csv")).open() as log:
        logged = [float(row["val_loss"]) for row in csv.DictReader(log) if row["val_loss"]][-1]
    scores = {variant: metrics["val_loss"] for variant, metrics in report_in(".")["metrics"].items()}
    assert scores["float" if scheme == "float" else "simulated"] == pytest.approx(logged, rel=1e-5)
    assert report_in(".")["agreement"]["quantization_error"] < 0.05
