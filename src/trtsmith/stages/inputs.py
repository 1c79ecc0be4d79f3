"""The options that say which model is meant, and what it is fed."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from typing_extensions import Self

from trtsmith.core.files import PathLike
from trtsmith.core.shapes import Profile, ShapesOption, parse_range
from trtsmith.core.tensors import TensorSpec, quoted
from trtsmith.core.values import ValueRanges, parse_values
from trtsmith.data.dataset import first_arrays, opened, refuse_idle_options
from trtsmith.data.saved import Saved, read_saved
from trtsmith.errors import InputError
from trtsmith.graph.describe import random_outputs
from trtsmith.runtime.runner import Runner
from trtsmith.sources.opening import Reading, open_source, recognise
from trtsmith.sources.signature import Clues
from trtsmith.sources.source import Source
from trtsmith.steps.pixel_inputs import ImageInputs
from trtsmith.steps.preprocessing import FIELDS, Preprocessing, PreprocessingOptions
from trtsmith.tensorrt.plugins import Plugins


class InputOptions(PreprocessingOptions, total=False):
    shapes: ShapesOption
    batch: Any
    batches: str | Sequence[int] | None
    data: Any
    weights: PathLike | None
    example_inputs: Any
    dtypes: Mapping[str, str] | None
    python: PathLike | None
    allow_pickle: bool
    values: Mapping[str, Any] | None
    plugins: Plugins


class CheckOptions(InputOptions, total=False):
    cut_at: str | Sequence[str]
    reference: Any
    allow_random: bool


@dataclass(frozen=True, kw_only=True)
class Inputs(Reading):
    """The fields are described at `export`."""

    shapes: ShapesOption = None
    batch: Any = None
    batches: str | Sequence[int] | None = None
    data: Any = None
    reference: Any = None
    plugins: Plugins = ()
    allow_random: bool = False

    preprocessing: Preprocessing = Preprocessing()  # noqa: RUF009

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """From a public function's keywords."""
        how = Preprocessing.parse({name: options.get(name) for name in FIELDS})
        rest = {name: value for name, value in options.items() if name not in FIELDS}
        pixels = rest.pop("uint8_images", ())
        if unknown := rest.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise TypeError(f"There is no keyword {quoted(unknown)}.")
        if pixels:  # Then the graph scales them, and their reader does not.
            rest["images"] = ImageInputs.parse(pixels, how)
            how = dataclasses.replace(how, mean=None, std=None)
        parsed = cls(**rest | {"data": opened(options.get("data"), how)}, preprocessing=how)
        refuse_idle_options(parsed.data, how.given())
        return parsed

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
        batch = None if self.batch is None else parse_range(self.batch)
        if batch is None and peer and peer.is_engine:
            batch = next((axes[0] for axes in peer.profiles[0].values() if axes), None)
        return open_source(model, self, clues, images, batch)

    def as_built(self, manifest: dict[str, Any] | None) -> "Inputs":
        """With an engine's cut, values and preprocessing, where no others are given."""
        stored = manifest or {}
        values = stored.get("values", {}) | dict(self.values or {})
        how = self.preprocessing.over(stored.get("preprocessing"))
        return dataclasses.replace(
            self,
            preprocessing=how,
            data=opened(self.data, how),
            cut_at=self.cut_at or stored.get("cut_at", ()),
            values=values,
        )

    def value_ranges(self, specs: Sequence[TensorSpec]) -> ValueRanges:
        names = {spec.name for spec in specs}
        free = {name: text for name, text in (self.values or {}).items() if name in names}
        return parse_values(free, specs)[1]

    def saved(
        self, source: Source, outputs: Sequence[TensorSpec], profiles: Sequence[Profile], limit: int
    ) -> Saved | None:
        if self.reference is None:
            return None
        return read_saved(self.data, self.reference, (source.inputs, outputs), profiles, limit)

    def unjudged(self, graph: ir.Model | None) -> list[str]:
        """The outputs that nothing can be compared with."""
        random = random_outputs(graph) if graph else {}
        for name, node in random.items() if not self.allow_random else ():
            raise InputError(
                f"Output {name!r} depends on random numbers from node {node.name!r} "
                f"({node.op_type}), so it cannot be verified. Make them an input of the model, "
                "or accept a check of its shape alone with --allow-random."
            )
        return list(random)
