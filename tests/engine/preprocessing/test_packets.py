"""Frames that are views of packets: at any byte offset, and with any stride."""

import numpy as np
import pytest
import torch

from dbrefocus import Plan, Scanner, from_verasonics
from tests.scanners import build_verasonics_workspace, make_scanner_acquisition, simulate_adc_counts
from tests.support import DEVICE, compute_error_db

ACQUISITIONS = {kind: make_scanner_acquisition(kind) for kind in ("rf", "iq")}
FRAMES = {kind: simulate_adc_counts(acquisition) for kind, acquisition in ACQUISITIONS.items()}


class StridedArray:
    """A third-party array that torch imports through DLPack, with strides in bytes as in CuPy."""

    def __init__(self, array):
        self._array = array
        self.dtype = array.dtype
        self.itemsize = array.itemsize
        self.strides = array.strides
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__

    def __getitem__(self, index):
        return StridedArray(self._array[index])

    def view(self, dtype):
        return StridedArray(self._array.view(dtype))


def pack_rows(values, header_bytes):
    """Return `values` as a view of packets, with a header before each index of its first axis."""
    packet_dtype = [("header", np.uint8, header_bytes), ("payload", values.dtype, values.shape[1:])]
    packets = np.zeros(len(values), packet_dtype)
    packets["header"] = 255
    packets["payload"] = values
    return packets["payload"]


def make_views(values):
    """Yield views equal to `values`, with various byte offsets, strides and array types."""
    for header_bytes in sorted({1, max(values.itemsize // 2, 1), values.itemsize}):
        yield pack_rows(values, header_bytes)
        yield StridedArray(pack_rows(values, header_bytes))
        payload = pack_rows(values[None], header_bytes)[0]
        yield payload
        yield torch.from_numpy(payload)
    tensor = torch.from_numpy(values).to(DEVICE)
    yield torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(values.shape)


def assert_views_match(scanner, values, expected):
    for view in make_views(values):
        scanner.push(view)
        for output in (scanner.pull(timeout_s=60), scanner.process(view)):
            assert output.error is None
            assert compute_error_db(output.mean, expected) < -100


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("rf", "i2"), ("rf", "f4"), ("iq", "i2"), ("iq", "f4"), ("iq", "c8"), ("iq", "c16")],
)
def test_frames_in_packets_equal_aligned_frames(kind, dtype):
    frame = FRAMES[kind]
    values = (frame @ [1, 1j] if dtype[0] == "c" else frame).astype(dtype, order="C")
    plan = Plan(ACQUISITIONS[kind], "adjoint", device=DEVICE)
    expected = plan(frame).mean
    for view in make_views(values):
        assert compute_error_db(plan(view).mean, expected) < -100
    with Scanner(plan, image=False) as scanner:
        assert_views_match(scanner, values, expected)


def test_misaligned_iq_pairs_with_time_gain_equal_aligned_pairs():
    plan = Plan(ACQUISITIONS["iq"], "adjoint", device=DEVICE)
    with Scanner(plan, image=False, time_gain=np.linspace(1, 2, 128)) as scanner:
        expected = scanner.process(FRAMES["iq"]).mean
        assert_views_match(scanner, FRAMES["iq"].astype("f4", order="C"), expected)


@pytest.mark.parametrize(("kind", "mode"), [("rf", "NS200BW"), ("iq", "BS100BW")])
def test_raw_buffers_in_packets_equal_aligned_buffers(kind, mode):
    variables = build_verasonics_workspace(ACQUISITIONS[kind], [FRAMES[kind]], mode=mode)
    setup = from_verasonics(variables)
    buffer = variables["RcvData"][0, 0]
    plan = Plan(setup.acquisition, "adjoint", device=DEVICE)
    with Scanner(plan, image=False, layout=setup.layout) as scanner:
        assert_views_match(scanner, buffer, scanner.process(buffer).mean)


@pytest.mark.parametrize("dtype", ["i2", "f4", "c8"])
def test_aligned_frames_are_not_copied(dtype):
    frame = FRAMES["iq"]
    values = (frame @ [1, 1j] if dtype == "c8" else frame).astype(dtype, order="C")
    view = pack_rows(values, 16)
    assert ACQUISITIONS["iq"].view_frame(view).data_ptr() == view.ctypes.data
