"""What turns a pretrained model's text or sound into inputs, and its outputs into answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1

# What the outputs mean.
CLASSES, TOKEN_CLASSES, SPAN, EMBEDDING = "classes", "token classes", "span", "embedding"
NEXT_TOKEN, TRANSCRIPT = "next token", "transcript"
BOXES, SEGMENTS = "boxes", "mask"  # Only --decode gives their answers.

Activation = Literal["softmax", "sigmoid", "none"]

USUAL_OVERLAP = 0.25  # Of two windows over a text or a volume.

MASK = "attention_mask"
TOKEN_INPUTS = ("input_ids", MASK, "token_type_ids", "position_ids")


@dataclass(frozen=True, kw_only=True)
class Processor:
    """It is plain data, so that it can be stored, and reading it runs no code of the model's."""

    format_version: int = FORMAT_VERSION
    task: str | None = None
    labels: tuple[str, ...] = ()
    activation: Activation = "softmax"
    tokenizer: str | None = None  # The JSON of the `tokenizers` library.
    prompt: str = ""  # Goes ahead of each text.
    prompts: dict[str, str] = field(default_factory=dict)  # Those to choose from, by name.
    pools_after_prompt: bool = False  # Then the graph holds the prompt's length.
    takes_pairs: bool = False  # One text alone is then refused.
    cuts_the_start: bool = False  # Of a text that is too long.
    extractor: dict[str, Any] | None = None  # The settings of transformers' feature extractor.
    takes_images: bool = False  # Then the options for images belong to the model, data or none.
    picture_fault: str | None = None  # How those options differ from the model's own processor.
    image_processor: dict[str, Any] | None = None  # Its settings, if it is to run in their place.
    equals_its_processor: bool = False  # Whether the options give its very pixels.
    longest: int | None = None  # The most tokens, or values of sound, that count.
    pads: bool = False  # Whether a sample may be padded.
    pad_id: int = 0  # In a transcript, the blank.
    window: int = 1  # How many values of sound give one step of the output,
    stride: int = 1  # and how far the next step lies.

    @property
    def inputs(self) -> tuple[str, ...]:
        """Those that it can make. Only a language model is sure to count positions from 0."""
        if not self.tokenizer:
            return "input_values", "input_features", MASK
        return TOKEN_INPUTS if self.task == NEXT_TOKEN else TOKEN_INPUTS[:-1]

    @property
    def reads(self) -> str | None:
        """The kind of file that it makes inputs of."""
        return "text" if self.tokenizer else "audio" if self.extractor else None
