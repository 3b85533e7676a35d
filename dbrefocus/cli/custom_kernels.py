"""The `--kernels` option: custom kernels loaded from a Python file."""

import ast
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from dbrefocus.errors import InputError
from dbrefocus.kernels import KERNEL_NAMES, Kernels, select_kernels

CustomKernels = Annotated[
    Path | None,
    typer.Option(help="A Python file whose functions replace kernels of the same name."),
]
#: difflib's ratio. One wrong letter in a six-letter name, such as "smoath", gives 0.83.
_MIN_NAME_SIMILARITY = 0.83


def load_kernels(device: str, path: Path | None) -> Kernels:
    """Return the kernels of `device`, with those that the Python file `path` defines replaced."""
    kernels = select_kernels(device)
    if path is None:
        return kernels
    symbols = _load_symbols(path)
    replacements = {name: symbols[name] for name in KERNEL_NAMES if name in symbols}
    if not replacements:
        raise InputError(f"{path} defines none of {', '.join(KERNEL_NAMES)}")
    _reject_misspelt_names(path, symbols)
    return kernels.replacing(path.stem, **replacements)


def _load_symbols(path: Path) -> dict[str, Any]:
    """Execute the Python file `path`, and return its globals except imported modules."""
    spec = spec_from_file_location(f"dbrefocus_kernels_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--kernels takes a .py file, and {path} is not one")
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return {
        name: value for name, value in vars(module).items() if not isinstance(value, ModuleType)
    }


def _reject_misspelt_names(path: Path, symbols: Mapping[str, object]) -> None:
    """Raise InputError for a public callable in `symbols` that was probably meant as a kernel.

    Such a callable is defined but never used in the file, or has a name similar to that of a kernel
    that the file does not define. Every other callable counts as a helper.
    """
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.id for node in variables if isinstance(node.ctx, ast.Store)}
    defined |= {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    unused = defined - {node.id for node in variables if isinstance(node.ctx, ast.Load)}
    missing_kernels = [name for name in KERNEL_NAMES if name not in symbols]
    for name, value in symbols.items():
        if name in KERNEL_NAMES or name.startswith("_") or not callable(value):
            continue
        is_class = isinstance(value, type)
        similar = get_close_matches(name.lower(), missing_kernels, 1, _MIN_NAME_SIMILARITY)
        if name in unused or (similar and not is_class):
            expected = f"'{similar[0]}'" if similar else f"one of {', '.join(KERNEL_NAMES)}"
            raise InputError(
                f"{path}: '{name}' is not a kernel name: rename it to {expected}, "
                f"or to '_{name}' if it is a helper"
            )
