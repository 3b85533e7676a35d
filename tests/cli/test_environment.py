"""Launcher variables and the state of Numba's cache do not stop a run."""

import errno
import os
import runpy
import socket

import pytest

from dbrefocus import InputError
from dbrefocus.cli.processes import join_process_group

LAUNCHER_VARIABLES = "WORLD_SIZE", "RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
VALID_VARIABLES = {
    "WORLD_SIZE": "2",
    "RANK": "0",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
}
KERNEL_SOURCE = """from dbrefocus.kernels.cpu.compile import jit_kernel
@jit_kernel
def double(x):
    return 2 * x
"""


def set_launcher_variables(monkeypatch, variables):
    for name in LAUNCHER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
        if variables.get(name) is not None:
            monkeypatch.setenv(name, variables[name])


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "1"},
        {"WORLD_SIZE": "1", "RANK": "0"},
        {"WORLD_SIZE": "", "RANK": "0"},
        {"WORLD_SIZE": "8"},
        {"WORLD_SIZE": "many", "MASTER_PORT": "none"},
        {"RANK": "3"},
    ],
)
def test_process_without_peers_runs_alone(monkeypatch, variables):
    set_launcher_variables(monkeypatch, variables)
    with join_process_group("cpu", exchanges_tensors=True) as group:
        group.wait_at_barrier()
        assert (group.rank, group.world_size, group.device.type) == (0, 1, "cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WORLD_SIZE", "two"),
        ("WORLD_SIZE", "0"),
        ("RANK", "2"),
        ("RANK", "-1"),
        ("MASTER_ADDR", None),
        ("MASTER_PORT", None),
        ("MASTER_PORT", "70000"),
        ("LOCAL_RANK", None),
    ],
)
def test_malformed_launcher_variable_is_named(monkeypatch, name, value):
    set_launcher_variables(monkeypatch, VALID_VARIABLES | {name: value})
    with (
        pytest.raises(InputError, match=f"variable {name} is"),
        join_process_group("cuda", exchanges_tensors=False),
    ):
        pass


def test_occupied_master_port_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        set_launcher_variables(monkeypatch, VALID_VARIABLES | {"MASTER_PORT": port})
        with (
            pytest.raises(InputError, match=f"MASTER_PORT={port}"),
            join_process_group("cpu", exchanges_tensors=False),
        ):
            pass


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that loads a new dispatcher of one kernel, as a new process would get."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    path = tmp_path / "tiny_kernel.py"
    path.write_text(KERNEL_SOURCE)
    return lambda: runpy.run_path(str(path), run_name=__name__)["double"]


def flip_machine_code_bit(data):
    index = data.index(b"\x7fELF") + 100 if b"\x7fELF" in data else len(data) // 2
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("suffix", "corrupt_bytes"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: data[: len(data) // 2]),
        ("nbi", lambda data: data.replace(b".1.nbc", b".2.nbc")),
        ("nbc", lambda data: b""),
        ("nbc", lambda data: bytes(len(data))),
        ("nbc", flip_machine_code_bit),
    ],
)
def test_damaged_cache_file_is_compiled_again_and_repaired(
    load_kernel, tmp_path, suffix, corrupt_bytes
):
    first_dispatcher = load_kernel()
    assert (first_dispatcher(2), first_dispatcher(0.25)) == (4, 0.5)
    path = min(tmp_path.glob(f"__pycache__/*.{suffix}"))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    for expected_hit_count in (0, 1):
        double = load_kernel()
        assert double(3) == 6
        assert double.stats.cache_hits.total() == expected_hit_count


def test_kernel_runs_without_writable_cache_directory(load_kernel, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()  # a file blocks the directory, for root too
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__/cache"))
    assert load_kernel()(3) == 6


@pytest.mark.parametrize("has_empty_index", [False, True])
def test_kernel_runs_when_cache_disk_is_full(load_kernel, tmp_path, monkeypatch, has_empty_index):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if has_empty_index:
        load_kernel()(3)
        next(tmp_path.glob("__pycache__/*.nbi")).write_bytes(b"")
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", raise_disk_full)
    assert load_kernel()(3) == 6
