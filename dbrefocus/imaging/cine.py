"""Encoding greyscale frames as GIF or MP4, one frame at a time. A failed write raises."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

from PIL import GifImagePlugin, ImageOps
from PIL.Image import Image

_GIF_TICK_MS = 10  # GIF stores durations in hundredths of a second
_GIF_TRAILER = b";"
#: Readers decode a GIF with the identity palette as one channel, and any other as RGB.
_INVERTED_PALETTE = [level for level in range(255, -1, -1) for _ in "RGB"]
_H264_RATE_FACTOR = 25


def write_gif(path: Path, frames: Iterator[Image], rate_hz: float) -> None:
    """Write a looping GIF. Timestamps are rounded, not durations, so the mean rate is `rate_hz`."""
    ticks_per_frame = 1e3 / rate_hz / _GIF_TICK_MS
    with path.open("wb") as file:
        for index, frame in enumerate(frames):
            indexed = ImageOps.invert(frame)
            indexed.putpalette(_INVERTED_PALETTE)
            if index == 0:
                file.writelines(GifImagePlugin.getheader(indexed, info={"loop": 0})[0])
            tick_count = round((index + 1) * ticks_per_frame) - round(index * ticks_per_frame)
            file.writelines(GifImagePlugin.getdata(indexed, duration=tick_count * _GIF_TICK_MS))
        file.write(_GIF_TRAILER)


def write_mp4(path: Path, frames: Iterator[Image], rate_hz: float) -> None:
    """Write an H.264 video. The frames must have an even width and height.

    ffmpeg is run directly, because imageio's writer ignores its exit status.
    """
    from imageio_ffmpeg import get_ffmpeg_exe

    first_frame = next(frames)
    command = [
        *(get_ffmpeg_exe(), "-loglevel", "error", "-xerror", "-y"),
        *(
            "-f",
            "rawvideo",
            "-pix_fmt",
            "gray",
            "-video_size",
            f"{first_frame.width}x{first_frame.height}",
        ),
        *("-framerate", f"{rate_hz:.6f}", "-i", "pipe:"),
        *("-codec:v", "libx264", "-crf", str(_H264_RATE_FACTOR), "-pix_fmt", "yuv420p"),
        *("-f", "mp4", f"file:{path}"),
    ]
    with TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)
        assert process.stdin is not None
        try:
            # A broken pipe means that ffmpeg exited. Its status is reported below.
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.writelines(frame.tobytes() for frame in chain([first_frame], frames))
        finally:
            process.wait()
        log.seek(0)
        errors = log.read().decode(errors="replace").splitlines()
    if process.returncode or errors:
        cause = errors[0].rpartition("] ")[2] if errors else "is the disk full?"
        raise OSError(
            f"cannot write {path.name}: ffmpeg exited with status {process.returncode}: {cause}"
        )
