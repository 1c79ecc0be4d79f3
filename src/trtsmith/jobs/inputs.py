"""The options that say which model is meant, and what it is fed."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from trtsmith.files import PathLike
from trtsmith.graph.images import ImageInputs
from trtsmith.runtime.runner import Runner
from trtsmith.samples.arrays import first_arrays, replayable
from trtsmith.shapes import ShapesOption
from trtsmith.sources.opening import Reading, open_source, recognise
from trtsmith.sources.signature import Clues
from trtsmith.sources.source import Source


class InputOptions(TypedDict, total=False):
    shapes: ShapesOption
    batch: Any
    batches: str | Sequence[int] | None
    data: Any
    weights: PathLike | None
    example_inputs: Any
    dtypes: Mapping[str, str] | None
    python: PathLike | None
    allow_pickle: bool


@dataclass(frozen=True, kw_only=True)
class Inputs(Reading):
    """The fields are described at `export`."""

    shapes: ShapesOption = None
    batch: Any = None
    batches: str | Sequence[int] | None = None
    data: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", replayable(self.data))

    def clues(self, peer: Runner | None, images: ImageInputs) -> Clues:
        return Clues(
            self.shapes,
            self.batch is not None,
            self.dtypes or {},
            first_arrays(self.data),
            peer.inputs if peer else (),
            [spec.name for spec in peer.outputs] if peer else (),
            images.names,
        )

    def open(
        self, model: Any, images: ImageInputs, peer: Runner | None = None
    ) -> AbstractContextManager[Source]:
        """`peer` is a model that it is to be compared with."""
        model = recognise(model, self)
        clues = Clues() if isinstance(model, Path) else self.clues(peer, images)
        return open_source(model, self, clues, images)
