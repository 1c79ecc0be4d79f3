"""What a reader of files is told, beside how to prepare them, and where it reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from trtsmith.core.files import Readable
from trtsmith.errors import InputError
from trtsmith.formats.processor import Processor

if TYPE_CHECKING:
    from trtsmith.runtime.deferred import Card


@dataclass(frozen=True)
class Reading:
    """The defaults suit samples that only check a model, and so may always be cut."""

    processor: Processor | None = None
    columns: tuple[str, ...] = ()
    prompt: str | None = None  # The name of one of the processor's.
    skip_damaged: bool | None = None  # None for a job that offers no such choice.
    truncate: bool = True
    may_sort: bool = False  # Whether batches may hold texts out of their order.
    may_pad: bool = False  # Whether a batch of pictures may be filled up with copies.
    card: "Card | None" = None  # The GPU that prepares pictures.
    gpu_decodes: bool = False
    side_by_side: bool = False  # Whether the batches of several videos may take turns.
    drop_frames: bool = False


class Log(NamedTuple):
    note: Callable[[str], None]
    damaged: Callable[[Readable, InputError], None]  # It raises, or lets the sample go.
