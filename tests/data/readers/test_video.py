import av
import pytest
from PIL import Image
from videos import get_frame_number, write_video

from msa_search.data.readers.video import UnreadableMediaError, read_middle_frame

CONSTANT_RATE_TIMESTAMPS = range(0, 31 * 40, 40)


@pytest.mark.parametrize("frame_count", [1, 3, 25, 41])
def test_middle_frame_at_constant_frame_rate(tmp_path, frame_count):
    path = write_video(tmp_path / "a.mp4", range(0, 40 * frame_count, 40))
    assert get_frame_number(read_middle_frame(path)) == frame_count // 2


def test_middle_frame_at_variable_frame_rate_is_temporal_midpoint(tmp_path):
    timestamps = [*range(0, 200, 10), *range(200, 2000, 200)]  # frame 24 spans 1.0 to 1.2 s
    assert get_frame_number(read_middle_frame(write_video(tmp_path / "a.mp4", [*timestamps, 2000, 2040, 2080]))) == 24


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("a.mkv", {}), ("a.ts", {})]
)
def test_middle_frame_without_frame_count_in_header(tmp_path, name, options):
    path = write_video(tmp_path / name, CONSTANT_RATE_TIMESTAMPS, options)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 0
    assert get_frame_number(read_middle_frame(path)) == 15


def test_middle_frame_with_nonzero_start_time(tmp_path):
    path = write_video(tmp_path / "a.mkv", [5000 + timestamp for timestamp in CONSTANT_RATE_TIMESTAMPS])
    assert get_frame_number(read_middle_frame(path)) == 15


def test_image_file_is_read_as_rgb_frame(tmp_path):
    Image.new("L", (8, 8), 60).save(tmp_path / "a.png")
    image = read_middle_frame(tmp_path / "a.png")
    assert (image.mode, get_frame_number(image)) == ("RGB", 10)


@pytest.mark.parametrize("name", ["a.mp4", "a.jpg"])
def test_corrupt_file_raises_unreadable_media_error(tmp_path, name):
    (tmp_path / name).write_bytes(b"not an image")
    with pytest.raises(UnreadableMediaError):
        read_middle_frame(tmp_path / name)
