"""The byte layout of the frames in a temporary result file, and checksums over those bytes.

Only `from_file` opens the file as HDF5. The other methods read raw bytes, so a corrupt file never
reaches libhdf5.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import BinaryIO, Self

import h5py

from dbrefocus.io.zea_writer import MAP_AXIS_NAMES, RAW_DATA_PATH, RESULT_GROUP

_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class ResultLayout:
    """The byte ranges of the arrays that have one entry for each frame."""

    frame_count: int
    extents: list[tuple[int, int]]  # (file offset, bytes per frame) of each array

    @classmethod
    def from_file(cls, temporary_path: Path) -> Self:
        """Return the layout of a file that `preallocate_result_file` has just written."""
        with h5py.File(temporary_path, locking=False) as file:
            frame_count = len(file[RAW_DATA_PATH])
            arrays = [
                file[RAW_DATA_PATH],
                *(
                    array
                    for name, array in file[RESULT_GROUP].items()
                    if name not in MAP_AXIS_NAMES
                ),
            ]
            extents = [
                (array.id.get_offset(), array.nbytes // frame_count)
                for array in arrays
                if array.shape[:1] == (frame_count,) and array.nbytes
            ]
        return cls(frame_count, sorted(extents))

    def compute_structure_checksum(self, temporary_path: Path) -> int:
        """Return the CRC-32 of this layout, the file's size and every byte outside the frames."""
        size_bytes = temporary_path.stat().st_size
        start = 0
        checksum = zlib.crc32(json.dumps([astuple(self), size_bytes]).encode())
        with temporary_path.open("rb") as file:
            for offset, frame_bytes in [*self.extents, (size_bytes, 0)]:
                for block in _read_blocks(file, start, offset - start):
                    checksum = zlib.crc32(block, checksum)
                start = offset + self.frame_count * frame_bytes
        return checksum

    def compute_frame_checksum(self, temporary_path: Path, index: int, prefix: bytes) -> int:
        """Return the CRC-32 of `prefix` followed by every array of frame `index`."""
        checksum = zlib.crc32(prefix)
        with temporary_path.open("rb") as file:
            for offset, frame_bytes in self.extents:
                for block in _read_blocks(file, offset + index * frame_bytes, frame_bytes):
                    checksum = zlib.crc32(block, checksum)
        return checksum

    def clear_frame(self, temporary_path: Path, index: int) -> None:
        """Set frame `index` to zeros, because a new result need not write all of its arrays."""
        with temporary_path.open("r+b") as file:
            for offset, frame_bytes in self.extents:
                for block in _read_blocks(file, offset + index * frame_bytes, frame_bytes):
                    zeros = bytes(len(block))
                    if block != zeros:
                        file.seek(file.tell() - len(block))
                        file.write(zeros)


def _read_blocks(file: BinaryIO, offset: int, size_bytes: int) -> Iterator[bytes]:
    file.seek(offset)
    while size_bytes > 0:
        block = file.read(min(size_bytes, _BLOCK_BYTES))
        if not block:
            return
        size_bytes -= len(block)
        yield block
