"""Opens local audio and video files with PyAV."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trtsmith.core.files import Readable, unreadable
from trtsmith.errors import UnavailableError


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise UnavailableError(
            "Audio and video need PyAV. Install it with: pip install 'trtsmith[video]'"
        ) from error
    return av


@contextlib.contextmanager
def opened(file: Readable, formats: str, expected: str) -> Iterator[Any]:
    """Open a container of one of FFmpeg's `formats`. A failure says that it is not `expected`."""
    av = pyav()
    # FFmpeg goes by a file's content, and would follow a playlist to other files or to the network.
    local = {"format_whitelist": formats, "protocol_whitelist": "file"}
    # Before version 19, PyAV refuses a file whose title is not UTF-8, unless it is told otherwise.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with (
            file.open("rb") as content,
            av.open(content, container_options=local, **lenient) as found,
        ):
            yield found
    except (av.FFmpegError, OSError) as error:
        raise unreadable(file, expected) from error
