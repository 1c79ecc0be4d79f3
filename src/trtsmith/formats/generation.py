"""`generation.json`: all but the weights that a bundle needs to generate. It holds no code."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from trtsmith.core.files import require_small
from trtsmith.formats import versioned

FORMAT_VERSION = 1
FILE = "generation.json"
TASK = "generate"  # In the bundle's index.

# The parts. One of the first two runs once for each batch, and gives some of the step's inputs.
# Only in sampling does the draw run, ahead of each step.
ENCODER, PROMPT, DRAW, STEP = "encoder", "prompt", "draw", "step"
# The step's input `state.X` takes its output `next.X`.
STATE, NEXT = "state.", "next."
# What stands among the tokens where the step is to choose any, or only a language.
FREE, LANGUAGE = -1, -2
MOST_CANDIDATES = 64  # That a token is sampled from.

_Count = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True, kw_only=True)
class Speech:
    """How sound becomes a log-mel spectrogram, and the tokens that steer a transcript."""

    rate: _Count
    fft: _Count  # The samples in a frame,
    hop: _Count  # and how far the next frame lies.
    frames: _Count  # In a window.
    filters: tuple[tuple[float, ...], ...]  # By band and frequency.
    frames_per_stamp: _Count
    no_timestamps: int  # All tokens above it are timestamps.
    latest_first_stamp: int | None = None
    languages: dict[str, int] = field(default_factory=dict)  # The codes, and then the names.
    tasks: dict[str, int] = field(default_factory=dict)
    language: int = LANGUAGE  # These three are the model's own choices.
    task: int | None = None
    timed: bool = False


@dataclass(frozen=True, kw_only=True)
class Generation:
    format_version: int = FORMAT_VERSION
    reads: Literal["text", "audio", "images"]
    batch: _Count
    words: _Count  # In the vocabulary. A row of logits may have more values.
    max_tokens: _Count
    max_input_tokens: _Count | None = None
    start: int | None = None  # The decoder's first token. With none, it continues its input.
    ends: tuple[int, ...] = ()
    pad: int = 0
    forced_first: int | None = None
    forced_last: int | None = None
    min_length: int = 0  # It counts the tokens of the start too.
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    tokenizer: str  # The JSON of the `tokenizers` library.
    tidies_spaces: bool = False
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # For that template.
    speech: Speech | None = None
    image_processor: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()  # They name the model's settings that are not followed.
    precision: str = "fp32"  # What was asked for, like the next.
    tolerance: float | None = None

    def __post_init__(self) -> None:
        needed = {
            "text": self.max_input_tokens,
            "audio": self.speech,
            "images": self.image_processor,
        }
        if not needed[self.reads]:
            raise ValueError(f"it does not say how to read {self.reads}")

    @property
    def room_ahead(self) -> int:
        """How many places of the cache lie ahead of the generated tokens."""
        if self.start is None:
            return self.max_input_tokens or 0
        return 1 + (0 if not self.speech else 3 if self.speech.languages else 1)

    @property
    def parts(self) -> tuple[str, str, str]:
        return PROMPT if self.start is None else ENCODER, DRAW, STEP

    @property
    def first_batch(self) -> int:
        """The rows of the first part. A window or a picture is work enough for a call."""
        return self.batch if self.reads == "text" else 1

    @property
    def places(self) -> int:
        return self.room_ahead + self.max_tokens

    @property
    def limits_in_words(self) -> str:
        taken = f" from up to {self.max_input_tokens}" if self.max_input_tokens else ""
        return f"It writes up to {self.max_tokens} tokens{taken}, in batches of {self.batch}."


def read_generation(folder: Path) -> Generation:
    with versioned.reading(f"'{folder / FILE}'", "Build the bundle again."):
        stored = require_small(folder / FILE).read_bytes()
        return msgspec.convert(versioned.parse(stored, FORMAT_VERSION), Generation)
