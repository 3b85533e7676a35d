"""The command-line interface. Each command is a function in the module of the same name."""

import io
import os
import re
import sys
from collections.abc import Collection
from importlib import import_module

import typer

from dbrefocus.cli.escaping import escape_text
from dbrefocus.cli.interrupts import handle_interrupts
from dbrefocus.errors import InputError

#: The summaries are kept here so that `--help` imports no command module, and therefore no torch.
COMMAND_SUMMARIES = {
    "recover": "Recover the echo of every element pair, and write a multistatic file.",
    "image": "Beamform a recording or a result, and write a B-mode image or a cine.",
    "live": "Replay a recording through a Scanner, and display its B-mode images.",
    "inspect": "Show each track's acquisition parameters, band, SNR and encoding rank.",
    "validate": "Recover from a subset of the transmits, predict the rest, and score each method.",
    "demo": "Simulate a heart at 10 dB SNR, recover it from a few transmits, and score the result.",
    "simulate": "Simulate a training corpus, split by subject. Run it again to resume or extend.",
    "train": "Train a network. Run it again to resume; run it under torchrun for several devices.",
    "export": "Write a network as ONNX graphs, and optionally as TensorRT engines.",
    "bench": "Time and score frames, samplers and kernels. Writes JSON and a plot.",
    "verify": "Check every kernel on every available back end against float64. "
    "Exits with 1 on any failure.",
    "evaluate": "Run the paper's experiments, and write CSV, figures and an HTML report.",
}


def build_application(loaded_commands: Collection[str] = COMMAND_SUMMARIES) -> typer.Typer:
    """Return the Typer application. Commands outside `loaded_commands` are listed only."""
    application = typer.Typer(
        help="Recover multistatic ultrasound data from a few encoded transmits. "
        "Research software, not a diagnostic device.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for name, summary in COMMAND_SUMMARIES.items():
        if name in loaded_commands:
            # A command's docstring is user-facing: it continues the summary in the help text.
            command = getattr(import_module(f"{__name__}.{name}"), name)
            help_text = f"{summary}\n\n{command.__doc__ or ''}".strip()
            application.command(help=help_text)(command)
        else:
            application.command(name, help=summary)(lambda: None)
    return application


def main() -> None:
    """Run the command in `sys.argv`, and report an expected failure as one `error:` line."""
    _configure_process()
    command_names = [argument for argument in sys.argv[1:] if argument in COMMAND_SUMMARIES]
    try:
        with handle_interrupts():
            application = build_application(command_names[:1])
            application()
    except (MemoryError, RuntimeError) as error:
        from dbrefocus.engine.runtime.limits import is_out_of_memory  # imports torch

        if not is_out_of_memory(error):
            raise
        sys.exit(_format_out_of_memory_error(error))
    except (InputError, OSError) as error:
        sys.exit("error: " + escape_text(" ".join(str(error).splitlines())))
    except ModuleNotFoundError as error:  # a bare checkout may lack a dependency
        sys.exit(f"error: this command needs the module '{error.name}', which is not installed")


def _configure_process() -> None:
    # A console's code page may be unable to encode "γ" or a file name.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # With transparent huge pages, the first access to a large tensor is 7 times faster.
    if "torch" not in sys.modules:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _format_out_of_memory_error(error: Exception) -> str:
    """Return one line with the first sentence of `error`, without torch's bracketed prefix."""
    message = str(error).rpartition("] ")[2]
    detail = re.split(r"\. |\n", message)[0] or "allocation failed"
    return f"error: out of memory ({detail}): free memory, or use fewer transmits or samples"
