"""Reads the middle frame of a video, or a still image."""

from pathlib import Path

import av
from PIL import Image, ImageOps


class UnreadableMediaError(Exception):
    pass


def read_middle_frame(path: Path) -> Image.Image:
    """The frame displayed at the clip's midpoint, in RGB and with its rotation metadata applied."""
    try:
        if Image.registered_extensions().get(path.suffix.lower(), "MPEG") != "MPEG":
            with Image.open(path) as image:
                return ImageOps.exif_transpose(image).convert("RGB")
        return _decode_frame(path, _find_middle_timestamp(path))
    except (OSError, ValueError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise UnreadableMediaError(getattr(error, "strerror", None) or str(error)) from None


def _open_container(path: Path) -> av.container.InputContainer:
    # A file with a video suffix can be a playlist of URLs, so only the file protocol is allowed.
    container = av.open(f"file:{path}", options={"protocol_whitelist": "file"})
    if not container.streams.video:
        container.close()
        raise UnreadableMediaError("it has no video stream")
    return container


def _find_middle_timestamp(path: Path) -> int:
    """Uses packet timestamps, since the header's frame count and duration can be missing or incorrect."""
    with _open_container(path) as container:
        packets = [
            (packet.pts, packet.duration or 0)
            for packet in container.demux(video=0)
            if packet.pts is not None and not packet.is_discard
        ]
    if not packets:
        raise UnreadableMediaError("it has no frames with timestamps")
    midpoint = (min(packets)[0] + sum(max(packets))) / 2
    return max(timestamp for timestamp, _ in packets if timestamp <= midpoint)


def _decode_frame(path: Path, timestamp: int) -> Image.Image:
    for should_seek in (True, False):  # some containers seek past the frame
        with _open_container(path) as container:
            if should_seek:
                container.seek(timestamp, stream=container.streams.video[0])
            frames = (frame for frame in container.decode(video=0) if frame.pts is not None and frame.pts >= timestamp)
            frame = next(frames, None)
            if frame is not None and (frame.pts == timestamp or not should_seek):
                image: Image.Image = frame.to_image()
                return image.rotate(frame.rotation, expand=True)
    raise UnreadableMediaError("its middle frame cannot be decoded")
