"""Options that several commands have in common, and parsers for list-valued options."""

import re
from pathlib import Path
from typing import Annotated

import typer

from dbrefocus.errors import InputError

Source = Annotated[
    Path, typer.Argument(metavar="INPUT", help="A zea, UFF, Verasonics, .mat or .npz file.")
]
Track = Annotated[str | None, typer.Option(help="The track's label, if the file has several.")]
Frame = Annotated[int, typer.Option(help="The frame index, from 0.")]
Weights = Annotated[
    Path | None,
    typer.Option(help="A checkpoint for flow or joined.", show_default="shipped weights"),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32, help="The seed of all random numbers.")]

_MAX_LIST_LENGTH = 10**6
_RANGE_PATTERN = re.compile(r"(?P<start>-?\d{1,18})(?:(?P<separator>[-:])(?P<end>\d{1,18}))?")


def parse_integer_list(option_name: str, text: str) -> list[int]:
    """Return the integers of a list such as "0,3,10-19". The form "10:20" excludes its end."""
    numbers: list[int] = []
    for item in text.split(","):
        match = _RANGE_PATTERN.fullmatch(item.strip())
        if not match:
            raise InputError(f"{option_name} takes whole numbers such as 0,3,10-19, not '{text}'")
        end = int(match["end"] or match["start"])
        item_range = range(int(match["start"]), end if match["separator"] == ":" else end + 1)
        if not 0 < len(item_range) <= _MAX_LIST_LENGTH - len(numbers):
            raise InputError(
                f"{option_name} takes 1 to {_MAX_LIST_LENGTH:,} numbers, "
                f"and '{item}' is outside that limit"
            )
        numbers += item_range
    return numbers


def parse_name_list(text: str) -> list[str]:
    """Return the names of a comma-separated list, in order and without duplicates."""
    return list(dict.fromkeys(item.strip() for item in text.split(",")))
