"""Answers an engine that rounds worse than its graph with steps that cost less than FP32 nodes."""

import collections
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Workaround
from trtsmith.optimize.driver import Driver, Proposer
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.proposers.missed_call import MissedCall
from trtsmith.optimize.proposers.workarounds import Workarounds
from trtsmith.passes.precision.arithmetic import Arithmetic
from trtsmith.passes.rewrites import rewrites
from trtsmith.passes.rewrites.activations import PRODUCTS
from trtsmith.passes.workarounds.sums import sum_in_fp32, with_every_product

log = logging.getLogger(__name__)

_MOST_WIDENED = 0.05  # Of the arithmetic. A convolution with FP32 sums takes three times as long.
_LEAST_GAIN = 0.1  # Of the miss.
_ENOUGH = 0.7  # Of the limits. One call is tried, and others may come off worse.


class _Step(NamedTuple):
    products: tuple[str, ...] = ()  # They sum in FP32.
    convolutions: tuple[str, ...] = ()  # They are kept in FP32.
    approximations: tuple[str, ...] = ()  # The rewrites that are dropped.

    def applied(self, recipe: Recipe) -> Recipe:
        sums = [Workaround(sum_in_fp32.name, self.products, "")] if self.products else []
        wide = dict.fromkeys(self.convolutions, "the engine's sums missed in FP16")
        return replace(
            recipe.without(self.approximations),
            types=replace(recipe.types, wide=recipe.types.wide | wide),
            workarounds=(*recipe.workarounds, *sums),
        )


class LessRounding(Proposer):
    """The emulation sums in FP32 and has an exact tanh, so only engines can show the need.

    They are built side by side for one call that missed, which is far quicker than whole ones.
    """

    def __init__(self, driver: Driver, workarounds: Workarounds) -> None:
        self._driver, self._workarounds = driver, workarounds
        self._in_vain: set[str] = set()  # The precisions in which no step has gained.
        self._taken = collections.defaultdict[str, list[_Step]](list)  # By precision.

    def propose(self, last: Outcome) -> Recipe | None:
        model, precision = self._driver.model, last.recipe.types.precision
        if not ((miss := last.miss) and miss.engine_executed and model.runnable):
            return None
        if precision in self._in_vain:
            return None
        if not (choices := [s for s in self._choices(last) if s not in self._taken[precision]]):
            return None
        call = MissedCall(model.reference, last, miss)
        if call.beyond_rounding or not call.emulated(last.typed).passed:
            return None
        log.info("The engine rounds worse than its graph, so more exact forms of it are tried")
        recipes = [step.applied(last.recipe) for step in choices]
        with self._driver.compiler.workbench(last.recipe) as bench:
            before, *after = bench.each(
                lambda each: bench.attempt(call.on(last.graphs.final(each)[0]), call.excess),
                [last.recipe, *recipes],  # By itself, a call may be judged otherwise.
            )
        shares = [each / before if before and each is not None else math.inf for each in after]
        log.debug("Of a miss by %.3g times, the steps leave %s", miss._excess, shares)
        if (best := _cheapest_that_serves(shares, miss._excess)) is None:
            self._in_vain.add(precision)
            return None
        self._taken[precision].append(choices[best])
        self._workarounds.keeping(last, recipes[best].workarounds)
        return recipes[best]

    def dropped(self, precision: str) -> list[str]:
        return [name for step in self._taken[precision] for name in step.approximations]

    def notes(self, final: Recipe) -> Iterator[str]:
        for name in self.dropped(final.types.precision):
            if name not in final.rewrites:
                yield f"The rewrite {name} was dropped, as it approximates and the engine missed."

    def _choices(self, last: Outcome) -> list[_Step]:
        """List what is left to try, the cheapest first.

        Attention's sums come only with all others, as casts may break its fusion.
        """
        products = [
            node
            for node in last.graphs.final(with_every_product(last.recipe))[0].graph
            if node.op_type in PRODUCTS and node.outputs[0].dtype == ir.DataType.FLOAT16
        ]
        weighted = [n for n in products if any(v and v.const_value is not None for v in n.inputs)]
        layers = _Step(tuple(str(node.name) for node in weighted), self._few_convolutions(last))
        inexact = tuple(name for name in last.recipe.rewrites if rewrites()[name].approximates)
        both = layers._replace(approximations=inexact)
        every = both._replace(products=tuple(str(node.name) for node in products))
        return list(
            filter(any, dict.fromkeys([layers, _Step(approximations=inexact), both, every]))
        )

    def _few_convolutions(self, last: Outcome) -> tuple[str, ...]:
        model, types = self._driver.model, last.recipe.types
        if types.precision != "fp16" or all(n.op_type != "Conv" for n in model.graph.graph):
            return ()
        work = Arithmetic(last.graphs.in_floats("fp16")[0], "fp16", model.reference, True)
        names = tuple(name for name in work.narrow(types) if work.nodes[name].op_type == "Conv")
        return names if work.share(names) <= _MOST_WIDENED else ()


def _cheapest_that_serves(shares: Sequence[float], excess: float) -> int | None:
    """Take the first that leaves room, or else the first that is about as good as the best.

    A share is what a step leaves of the miss, which is `excess` times its limit.
    """
    left = [share * excess for share in shares]
    about_the_best = min(left) / (1 - _LEAST_GAIN)
    if min(left) <= 1:
        enough = min(max(_ENOUGH, about_the_best), 1)
    else:
        enough = min(about_the_best, (1 - _LEAST_GAIN) * excess)
    return next((index for index, each in enumerate(left) if each <= enough), None)
