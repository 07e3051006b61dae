"""The `qat` command. Nothing heavy is imported before the arguments are read, so `--help` is instant."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources

from qat.support.errors import QatError, printable

COMMANDS = {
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


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    groups = "\n".join(f"  {group + '=':<11} {', '.join(options)}" for group, options in builtin_choices().items())
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="qat",
        description="Quantization-aware training for unmodified PyTorch models, with a verified int8 export.",
        epilog=f"config groups:\n{groups}",
        formatter_class=layout,
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {}
    for name, (purpose, example) in COMMANDS.items():
        epilog = f"example:\n  {example}\n\nconfig groups:\n{groups}"
        command = subparsers.add_parser(name, help=purpose, description=purpose, epilog=epilog, formatter_class=layout)
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a config group's option, or one value")
        command.add_argument(
            "--config-dir", "-cd", action="append", default=[], metavar="DIR", help="a folder of config groups"
        )
        command.add_argument("--multirun", "-m", action="store_true", help="run once for each value in KEY=A,B")
        command.add_argument("--cfg", "-c", nargs="?", const="job", choices=["job"], help="print the config and stop")
        commands[name] = command
    return parser, commands


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Our errors name their cause, so they end the command without a traceback."""
    try:
        yield
    except QatError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser, commands = _parsers()
    command = parser.parse_args(argv[:1]).command
    arguments = commands[command].parse_intermixed_args(argv[1:])
    with reporting_errors():
        from qat.cli.config.compose import run_with_hydra

        run_with_hydra(command, arguments.overrides, arguments.config_dir, arguments.multirun, bool(arguments.cfg))
