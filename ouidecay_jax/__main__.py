"""The `ouidecay` command. It can say what is missing even where the extra is not installed."""

import logging
import sys


def _report_unraisable(details: "sys.UnraisableHookArgs") -> None:
    # After a checkpoint fails, TensorStore's pending callbacks each print this with a traceback.
    if str(details.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(details)


def main() -> None:
    logging.basicConfig(format="ouidecay: %(message)s")
    sys.unraisablehook = _report_unraisable
    try:
        from ouidecay_jax.experiments import cli

        cli.main(sys.argv[1:])
    except ModuleNotFoundError as error:
        sys.exit(
            f"ouidecay: {error}. The command needs the `experiments` extra. In the project's "
            'directory, run: pip install ".[experiments]"'
        )


if __name__ == "__main__":
    main()
