"""Sizes that may depend on the data, and arithmetic on them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form


class Unpaddable(Exception):
    """A node's result is not proven to stay right when its inputs are padded."""

    node: ir.Node | None = None


@dataclass(frozen=True)
class Length:
    """A number, and a bound on it that follows from shapes alone. Both are INT64 vectors of one."""

    count: ir.Value
    bound: ir.Value
    natural: bool = True  # Whether it is known not to be negative.


Term = Length | int
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Div": lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    "Max": max,
    "Min": min,
    "Mul": operator.mul,
    "Sub": operator.sub,
}
ARITHMETIC = frozenset(_ON_INTEGERS)


def varies(term: Term) -> bool:
    """Tell whether it depends on the data."""
    return isinstance(term, Length) and term.count is not term.bound


def is_natural(term: Term) -> bool:
    return term.natural if isinstance(term, Length) else term >= 0


class Writer:
    """Adds nodes ahead of the one that `form` is for. Equal ones are shared, and so equal sizes."""

    def __init__(self, form: Form) -> None:
        self.form, self._made = form, dict[Any, ir.Value]()

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [each if each is None else self.value(each) for each in inputs]
        if (key := (op, *values, repr(attributes))) not in self._made:
            self._made[key] = self.form(op, *values, **attributes)
        return self._made[key]

    def value(self, given: Any) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        array = given if isinstance(given, np.ndarray | np.generic) else np.array(given, np.int64)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = self.form.editor.constant(self.form.node, array)
        return self._made[key]

    def count(self, term: Term) -> ir.Value:
        return term.count if isinstance(term, Length) else self.value([term])

    def bound(self, term: Term) -> ir.Value:
        return term.bound if isinstance(term, Length) else self.value([term])

    def room(self, term: Term) -> Term:
        """Return the size that an axis of this length is padded to."""
        return Length(term.bound, term.bound, term.natural) if isinstance(term, Length) else term

    def integers(self, value: ir.Value) -> ir.Value:
        wanted = ir.DataType.INT64
        return value if value.dtype == wanted else self("Cast", value, to=int(wanted))

    def places(self, term: Term) -> ir.Value:
        """Number the entries of an axis, with its padding."""
        return self("Range", 0, self("Squeeze", self.bound(term), [0]), 1)

    def filled(self, term: Term, trailing: int = 0) -> ir.Value:
        """Mark the entries that are no padding, along an axis that so many others follow."""
        mask = self("Less", self.places(term), self.count(term))
        return self("Reshape", mask, [-1, *[1] * trailing]) if trailing else mask

    def apply(self, op: str, a: Term, b: Term) -> Term:
        """Compute with the counts and with the bounds. The operation must keep their order."""
        if isinstance(a, int) and isinstance(b, int):
            return _ON_INTEGERS[op](a, b)
        if b == {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op, a):
            return a
        if a == {"Add": 0, "Mul": 1}.get(op) or (op == "Max" and a == 0 and is_natural(b)):
            return b
        falls = (op in ("Sub", "Div") and varies(b)) or (
            op in ("Mul", "Div")
            and any(varies(one) and not is_natural(other) for one, other in ((a, b), (b, a)))
        )
        if falls:
            raise Unpaddable("it computes a size that may fall as another grows")
        signs = is_natural(a), is_natural(b)
        natural = any(signs) if op == "Max" else all(signs) and op != "Sub"
        count = self(op, self.count(a), self.count(b))
        return Length(count, self(op, self.bound(a), self.bound(b)), natural)

    def packing(self, mask: ir.Value, size: Term) -> tuple[ir.Value, Length]:
        """Order the places of a vector so that the marked ones come first, and count those."""
        ones, places = self.integers(mask), self.places(size)
        seen, count = self("CumSum", ones, 0), self("ReduceSum", ones)
        behind = self("Add", count, self("Sub", places, seen))
        targets = self("Where", mask, self("Sub", seen, 1), behind)
        return self("ScatterElements", places, targets, places), Length(count, self.bound(size))
