"""A call that has returned, and whose samples were in it."""

from collections.abc import Sequence
from typing import NamedTuple

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import InMemory
from trtsmith.runtime.batching import Piece
from trtsmith.tasks.data.files import Batch


class FinishedCall(NamedTuple):
    """One piece of one batch, with its outputs."""

    number: int  # The batch's.
    batch: Batch
    rows: slice  # The batch's samples that are in this piece.
    piece: Piece
    outputs: Arrays

    @property
    def origins(self) -> Sequence[str]:
        """The file of all of the piece's samples, or of each."""
        origins = self.batch.origins or [str(self.number)]
        return origins[self.rows] if len(origins) > 1 else origins

    def first(self, count: int) -> "FinishedCall":
        """Return the call as if only so many samples were the caller's, and the batch's last."""
        rows = slice(self.rows.start, self.rows.start + count)
        return self._replace(rows=rows, piece=self.piece._replace(rows=count, last=True))

    def sample_in_words(self, row: int, earlier: int) -> str:
        """Name a sample of the piece. So many `earlier` ones have run."""
        batch, index = self.batch, self.rows.start + row
        if not batch.origins:
            return f"sample {earlier + row}"
        if batch.files and isinstance(file := batch.files[index % len(batch.files)], InMemory):
            return file.name
        details = batch.details[index] if batch.details else {"sample": index}
        which = (
            f"{key} {details[key]} of " for key in ("line", "frame", "sample") if key in details
        )
        return f"{next(which, '')}'{batch.origins[index if len(batch.origins) > 1 else 0]}'"
