"""The `qat` command. Nothing heavy is imported before the arguments are read, so `--help` is instant."""

import argparse
import sys

from qat.cli.config.choices import COMMANDS, builtin_choices
from qat.cli.process import reporting_errors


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


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser, commands = _parsers()
    command = parser.parse_args(argv[:1]).command
    arguments = commands[command].parse_intermixed_args(argv[1:])
    with reporting_errors():
        from qat.cli.commands.dispatch import run_command
        from qat.cli.config.compose import Request, run_with_hydra

        request = Request(command, arguments.overrides, arguments.config_dir, arguments.multirun, bool(arguments.cfg))
        run_with_hydra(request, run_command)
