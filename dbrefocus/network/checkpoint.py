"""Reading and writing checkpoints: safetensors files with a JSON header. See docs/training.md."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dbrefocus.errors import InputError
from dbrefocus.network.architecture import Architecture
from dbrefocus.network.unet import UNet

FORMAT_VERSION = 1
BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write `tensors` to `path`, with `header` and the format version as JSON metadata."""
    metadata = {"dbrefocus": json.dumps({"format_version": FORMAT_VERSION, **header})}
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    path.write_bytes(save(cpu_tensors, metadata))


def read_tensors(
    path: Path, purpose: str | tuple[str, ...]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and header of a file from `write_tensors`.

    Raise InputError if the file is invalid, or its purpose is not `purpose` or one of them.
    """
    purposes = (purpose,) if isinstance(purpose, str) else purpose
    if not path.is_file():
        raise InputError(f"{path}: " + ("is not a file" if path.exists() else "no such file"))
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["dbrefocus"])
            version = header["format_version"]
            if version != FORMAT_VERSION:
                raise InputError(f"{path}: checkpoint format {version} needs a newer dbrefocus")
            if header["purpose"] not in purposes:
                raise InputError(f"{path}: holds {header['purpose']}, not {' or '.join(purposes)}")
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path}: not a whole safetensors file ({error})") from error
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path}: not a checkpoint that dbrefocus wrote") from error


def save_network(path: Path, network: UNet, header: Mapping[str, Any]) -> None:
    """Write `network` to `path`. `header` must hold at least `purpose` and `trained_steps`."""
    architecture = asdict(network.architecture)
    write_tensors(path, network.state_dict(), {"architecture": architecture, **header})


def load_network[Parsed](
    path: Path, purpose: str | tuple[str, ...], parse_header: Callable[[dict[str, Any]], Parsed]
) -> tuple[UNet, Parsed]:
    """Return a frozen network on the CPU, and `parse_header(header)`.

    Raise InputError if the checkpoint is inconsistent, untrained or not finite.
    """
    tensors, header = read_tensors(path, purpose)
    try:
        network = _build_network(header["architecture"], tensors)
        is_trained = header["trained_steps"] > 0
        parsed_header = parse_header(header)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: its header is incomplete or does not match its weights"
        ) from error
    if not is_trained:
        raise InputError(f"{path}: these weights are untrained, and cannot produce a result")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path}: some weights are not finite")
    return network.requires_grad_(False), parsed_header


def _build_network(stored_fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> UNet:
    """Return a float32 network from the JSON form of its `Architecture` and its weights."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in stored_fields.items()
    }
    architecture = Architecture(**fields)
    block_count = sum(architecture.blocks)
    if block_count > len(tensors):  # checked first, so that a corrupt count builds no layers
        raise ValueError(f"the header has {block_count} blocks for {len(tensors)} tensors")
    with torch.device("meta"):
        network = UNet(architecture)
    network.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    return network
