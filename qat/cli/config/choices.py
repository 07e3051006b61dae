"""The commands, and the options of the built-in config groups."""

from importlib import resources

#: By name: what it does, and an example.
COMMANDS = {
    "quantize": (
        "take a pretrained model to a checked int8 file, with unlabelled samples",
        "qat quantize model=timm model.name=resnet18 samples=photos/ output=out/model.onnx",
    ),
    "train": ("train with QAT, then export and check the int8 model", "qat train recipe=digits trainer.devices=2"),
    "convert": (
        "export and check the int8 model of a checkpoint",
        "qat convert checkpoint=last.ckpt output=model.onnx",
    ),
    "evaluate": ("score a checkpoint in float, simulated and int8", "qat evaluate run_dir=runs/a"),
    "analyze": ("rank the layers by the accuracy that they lose", "qat analyze run_dir=runs/a budget=0.005"),
    "plan": ("show how each op would be quantized, and why", "qat plan qconfig.modules.head=float"),
}


def builtin_choices() -> dict[str, list[str]]:
    folders = {entry.name: entry for entry in resources.files("qat.conf").iterdir() if entry.is_dir()}
    folders = {"recipe": resources.files("qat.recipes"), **dict(sorted(folders.items()))}
    names = {
        group: sorted(f.name[:-5] for f in folder.iterdir() if f.name.endswith(".yaml"))
        for group, folder in folders.items()
    }
    return {group: options for group, options in names.items() if options}
