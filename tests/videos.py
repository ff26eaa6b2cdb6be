"""Generated videos in which each frame's pixel value is 6 times its frame number."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, timestamps, options=None, frame_size=32, first=0):
    """`timestamps` are the frames' presentation times in milliseconds. Frame numbers start at `first`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream("libx264", rate=25, options={"crf": "10", "g": "12", "bf": "2"})
        stream.codec_context.width = stream.codec_context.height = frame_size
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for frame_number, timestamp in enumerate(timestamps, first):
            frame = av.VideoFrame.from_ndarray(
                np.full((frame_size, frame_size, 3), 6 * frame_number, dtype=np.uint8), format="rgb24"
            )
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def get_frame_number(image):
    return round(float(np.asarray(image).mean()) / 6)
