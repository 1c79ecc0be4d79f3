"""A source with some of its inputs fixed."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, exact_profile
from trtsmith.core.tensors import quoted
from trtsmith.graph.interface import with_frozen_inputs
from trtsmith.repairs import Repair
from trtsmith.sources.source import Source, View


class Frozen(View):
    def __init__(self, inner: Source, values: Arrays) -> None:
        free = [spec for spec in inner.inputs if spec.name not in values]
        super().__init__(inner, free, {name: repr(a.tolist()) for name, a in values.items()})
        self._values = values

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        return inputs | self._values

    def graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
        fixed = exact_profile({name: array.shape for name, array in self._values.items()})
        whole = self.inner_graph([profile | fixed for profile in profiles], exporter)
        words = f"Frozen, and so no longer an input: {quoted(self._values)}."
        self.repairs = (*self.repairs, Repair("frozen-inputs", words))
        return with_frozen_inputs(whole, self._values)
