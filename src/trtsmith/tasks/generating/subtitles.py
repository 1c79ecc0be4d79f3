"""A transcript's segments as SubRip or WebVTT."""

import html
from collections.abc import Iterable

from trtsmith.tasks.contract import Answer

FORMATS = ("srt", "vtt")


def subtitles(segments: Iterable[Answer], kind: str) -> str:
    is_vtt = kind == "vtt"
    cues = ["WEBVTT\n"] if is_vtt else []
    spoken = (each for each in segments if each["text"].strip())
    for number, segment in enumerate(spoken, 1):
        start, end = (_time(segment[key], "." if is_vtt else ",") for key in ("start", "end"))
        text = " ".join(segment["text"].split())  # An empty line would end the cue.
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
        cues.append(f"{number}\n{start} --> {end}\n{text}\n")
    return "".join(f"{cue}\n" for cue in cues)


def _time(seconds: float, mark: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"
