"""Isolation of the engine from the autocast and default-device modes of the calling thread."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def use_default_torch_modes() -> Iterator[None]:
    """Disable autocast and any default device, in this thread and for this block only.

    Every public entry point that computes is decorated with this.
    """
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
