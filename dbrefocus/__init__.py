"""Multistatic recovery for ultrasound: build a `Plan` per acquisition, and call it per frame."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dbrefocus.api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import a submodule or public name on first use, since torch takes a second or more."""
    if find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    if name == "__all__" or not name.startswith("_"):
        return getattr(import_module("dbrefocus.api"), name)
    raise AttributeError(name)


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__")]
