"""Answers an engine that rounds worse than its graph with sums in FP32, which cost little."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Workaround
from trtsmith.optimize.driver import Driver, Proposer
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.proposers.missed_call import MissedCall
from trtsmith.optimize.proposers.workarounds import Workarounds
from trtsmith.passes.precision.arithmetic import Arithmetic
from trtsmith.passes.workarounds.sums import PRODUCTS, sum_in_fp32, with_every_product

log = logging.getLogger(__name__)

_MOST_WIDENED = 0.05  # Of the arithmetic. A convolution with FP32 sums takes three times as long.
_LEAST_GAIN = 0.1  # Of the miss. A step that gains less is taken back.

Names = tuple[str, ...]


class WiderSums(Proposer):
    """The emulation sums in FP32, so only an engine can show the need."""

    def __init__(self, driver: Driver, workarounds: Workarounds) -> None:
        self._driver, self._workarounds = driver, workarounds
        self._tried: set[tuple[str, str]] = set()  # Precisions, and the names of steps.
        self._before: Outcome | None = None  # What the last step was to mend.

    def propose(self, last: Outcome) -> Recipe | None:
        before, self._before, model = self._before, None, self._driver.model
        if before and before.miss and not _gains(last, before.miss._excess):
            return self._workarounds.keeping(before, before.recipe.workarounds)
        if not ((miss := last.miss) and miss.engine_executed and model.runnable):
            return None
        precision = last.recipe.types.precision
        fresh = (step for step in self._steps(last) if (precision, step[0]) not in self._tried)
        if not (step := next(fresh, None)):
            return None
        call = MissedCall(model.reference, last, miss)
        if call.beyond_rounding or not call.emulated(last.typed).passed:
            return None
        log.info("The engine rounds worse than its graph, so more of its sums get FP32")
        self._tried.add((precision, step[0]))
        self._before, (_, products, convolutions) = last, step
        sums = [Workaround(sum_in_fp32.name, products, "")] if products else []
        recipe = self._workarounds.keeping(last, (*last.recipe.workarounds, *sums))
        wide = recipe.types.wide | dict.fromkeys(convolutions, "the engine's sums missed in FP16")
        return replace(recipe, types=replace(recipe.types, wide=wide))

    def _steps(self, last: Outcome) -> Iterator[tuple[str, Names, Names]]:
        """Yield each step's name, the products that it sums in FP32, and the nodes that it widens.

        Those of attention come last, as casts may break its fusion.
        """
        products = [
            node
            for node in last.graphs.final(with_every_product(last.recipe))[0].graph
            if node.op_type in PRODUCTS and node.outputs[0].dtype == ir.DataType.FLOAT16
        ]
        weighted = [n for n in products if any(v and v.const_value is not None for v in n.inputs)]
        if (convolutions := self._few_convolutions(last)) or weighted:
            yield "layers", tuple(str(node.name) for node in weighted), convolutions
        if others := tuple(str(node.name) for node in products if node not in weighted):
            yield "attention", others, ()

    def _few_convolutions(self, last: Outcome) -> Names:
        model, types = self._driver.model, last.recipe.types
        if types.precision != "fp16" or all(n.op_type != "Conv" for n in model.graph.graph):
            return ()
        work = Arithmetic(last.graphs.in_floats("fp16")[0], "fp16", model.reference, True)
        names = tuple(name for name in work.narrow(types) if work.nodes[name].op_type == "Conv")
        return names if work.share(names) <= _MOST_WIDENED else ()


def _gains(last: Outcome, excess: float) -> bool:
    return last.passed or bool(last.miss and last.miss._excess < (1 - _LEAST_GAIN) * excess)
