"""Parses the command line, and reports a failure in one line."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from ouidecay_jax.experiments.commands.bench import Bench
from ouidecay_jax.experiments.commands.compare import Compare
from ouidecay_jax.experiments.commands.predict import Predict
from ouidecay_jax.experiments.commands.testbed import Testbed
from ouidecay_jax.experiments.commands.train import Train
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.tasks.presets import RECIPES

_COMMANDS: dict[str, Any] = {
    "train": Train,
    "predict": Predict,
    "compare": Compare,
    "bench": Bench,
    "testbed": Testbed,
}


def main(arguments: Sequence[str]) -> None:
    # Orbax logs a traceback for each array that it fails to write, and then raises the error.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        plans = parse_arguments(arguments)
        plans[0].run(plans, arguments)
    except (InputError, OSError) as error:
        sys.exit(f"ouidecay: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "out of memory" not in str(error).lower():
            raise
        sys.exit("ouidecay: out of memory. Lower --batch-size, --image-size, --width or --depth.")
    except KeyboardInterrupt:
        sys.exit("ouidecay: stopped. A run resumes when you repeat the command.")


def parse_arguments(arguments: Sequence[str]) -> list[Any]:
    """The command's options: once, or for a table that spans recipes, once for each."""
    parser = argparse.ArgumentParser("ouidecay", description="Adaptive weight decay, compared.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = str(command.__doc__).splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, add_help=False, allow_abbrev=False)
        # These two decide the defaults of the other flags, so they are read first.
        subparser.add_argument("--recipe", choices=RECIPES, metavar="NAME")
        subparser.add_argument("--table", type=int, choices=(2, 3, 5))
    first, _ = parser.parse_known_args(arguments)
    command, program = _COMMANDS[first.command], f"ouidecay {first.command}"
    if not hasattr(command, "list_defaults"):
        return [tyro.cli(command, args=arguments[1:], prog=program)]
    return [
        tyro.cli(command, default=default, args=arguments[1:], prog=program)
        for default in command.list_defaults(first.recipe, first.table)
    ]
