"""The process group of a command, which runs as a single process or under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from dbrefocus.errors import InputError
from dbrefocus.kernels import select_kernels

_MAX_INT32 = 2**31 - 1
_MAX_PORT = 2**16 - 1
#: One frame may take hours, and torchrun stops the other processes if one dies.
_BARRIER_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank, and the number of processes."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    def wait_at_barrier(self) -> None:
        """Block until every process has called this method."""
        if self.world_size > 1:
            distributed.barrier()


@contextmanager
def join_process_group(device: str, exchanges_tensors: bool) -> Iterator[ProcessGroup]:
    """Join torchrun's process group, or yield a group of one unless RANK is set and WORLD_SIZE > 1.

    Args:
        device: Under torchrun, "cuda" selects the GPU whose index is LOCAL_RANK.
        exchanges_tensors: Whether the processes need more than barriers. On GPUs it selects NCCL.
    """
    has_rank = os.environ.get("RANK") and os.environ.get("WORLD_SIZE")
    world_size = _read_integer_variable("WORLD_SIZE", 1, _MAX_INT32) if has_rank else 1
    if world_size == 1:
        yield ProcessGroup(select_kernels(device).device)
        return
    rank = _read_integer_variable("RANK", 0, world_size - 1)
    port = _read_integer_variable("MASTER_PORT", 1, _MAX_PORT)
    address = os.environ.get("MASTER_ADDR")
    if not address:
        raise _make_variable_error("MASTER_ADDR", "a host name or address")
    if device == "cuda":
        device = f"cuda:{_read_integer_variable('LOCAL_RANK', 0, world_size - 1)}"
    torch_device = select_kernels(device).device
    try:
        if torch_device.type == "cuda" and exchanges_tensors:
            distributed.init_process_group("nccl", device_id=torch_device)
        else:
            distributed.init_process_group("gloo", timeout=_BARRIER_TIMEOUT)
    except distributed.DistError as error:
        raise InputError(
            f"rank {rank} of {world_size} cannot join the process group at MASTER_ADDR={address}, "
            f"MASTER_PORT={port}: {error}"
        ) from error
    try:
        yield ProcessGroup(torch_device, rank, world_size)
    finally:
        distributed.destroy_process_group()


def _read_integer_variable(name: str, minimum: int, maximum: int) -> int:
    with suppress(KeyError, ValueError):
        value = int(os.environ[name])
        if minimum <= value <= maximum:
            return value
    raise _make_variable_error(name, f"an integer from {minimum} to {maximum}")


def _make_variable_error(name: str, expected: str) -> InputError:
    actual = repr(os.environ[name]) if name in os.environ else "not set"
    return InputError(
        f"the environment variable {name} is {actual}, but must be {expected}: "
        "start the command with torchrun, or unset WORLD_SIZE to run one process"
    )
