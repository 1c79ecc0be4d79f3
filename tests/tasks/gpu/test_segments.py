"""The parts of a video decode by themselves to its own frames. FFmpeg's decoder takes each here."""

import contextlib
import time

import numpy as np
import pytest
from pictured import photo
from scenes import video

from trtsmith.tasks.data.video_damage import frames_until_damage
from trtsmith.tasks.gpu.segments import Segments, _Part

av = pytest.importorskip("av")


def film(name, codec="libx264", count=200, **settings):
    picture = photo(48, 64)
    return video(name, [np.roll(picture, n, 1) for n in range(count)], codec, **settings)


def in_parts(file, width, ahead):
    """Return the frames, the number of parts, and the most frames that waited."""
    parts, decoded, frames, waited = [], [], [], 0

    class Part:
        def __init__(self):
            self.codec = av.CodecContext.create(stream.codec_context.name, "r")
            self.is_closed = False
            parts.append(self)

        def decode(self, content, stamp):
            if packet := content and av.Packet(content):
                packet.pts = stamp
            decoded.extend(found := self.codec.decode(packet))
            return found

        def close(self):
            self.is_closed = True

    with av.open(file) as container:
        stream = container.streams.video[0]
        with contextlib.closing(Segments(stream, Part, width, ahead)) as segments:
            packets = segments.packets(container.demux())
            for frame in frames_until_damage(stream, packets, segments.decode):
                frames.append((frame.pts, frame.to_ndarray().tobytes()))
                waited = max(waited, len(decoded) - len(frames))
    assert all(part.is_closed for part in parts)
    return frames, len(parts), waited


def whole(file):
    with av.open(file) as container:
        return [(each.pts, each.to_ndarray().tobytes()) for each in container.decode(video=0)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize(
    ("codec", "options", "parts"),
    [
        ("libx264", {"x264-params": "keyint=50:scenecut=0"}, 4),
        ("libx264", {"x264-params": "keyint=1"}, 5),
        ("libx264", {"x264-params": "keyint=50:scenecut=0:open-gop=1:b-adapt=0"}, 1),
        ("libx265", {"x265-params": "keyint=50:scenecut=0:open-gop=0"}, 4),
        ("libx265", {"x265-params": "keyint=50:scenecut=0"}, 1),
    ],
)
def test_a_video_is_parted_only_where_nothing_looks_back(name, codec, options, parts):
    expected = whole(film(name, codec, encoder=options))
    for width, ahead in (3, 1000), (4, 70), (2, 1), (1, 1000):
        frames, count, waited = in_parts(name, width, ahead)
        assert frames == expected and len(frames) == 200
        assert count == (parts if width > 1 else 1)
        assert waited <= (max(ahead, 12) if count > 1 else 12) + 5


def test_a_key_frame_that_lacks_an_earlier_parameter_set_starts_no_part():
    with av.open(film("a.ts", encoder={"x264-params": "keyint=50:scenecut=0"})) as container:
        source = container.streams.video[0]
        with av.open("b.ts", "w") as target:
            stream = target.add_stream_from_template(source)
            for index, packet in enumerate(each for each in container.demux() if each.size):
                units = bytes(packet).split(b"\0\0\1")
                kept = [u for u in units if index != 100 or not u or u[0] & 31 != 8]
                copy = av.Packet(b"\0\0\1".join(kept))
                for fact in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                    setattr(copy, fact, getattr(packet, fact))
                copy.stream = stream
                target.mux(copy)
    frames, count, _ = in_parts("b.ts", 4, 1000)
    assert frames == whole("b.ts") and count == 3


def test_packets_keep_their_order_when_threads_take_no_more_work():
    decoded = []

    class Slow:
        def decode(self, _, number):
            time.sleep(0.01 * (number < 3))
            decoded.append(number)

    part = _Part(Slow())
    for number in range(6):
        part.add(b"", number)
    part.start(3)
    part._thread.shutdown(wait=False)  # As when the main thread returns.
    part.start()
    assert decoded == list(range(6))
