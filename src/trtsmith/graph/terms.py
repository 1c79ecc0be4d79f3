"""Values that a rule can compute with as with NumPy's arrays. Each operation inserts a node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64


def _binary(op: str, swapped: bool = False) -> Any:
    def method(self: "Term", other: Any) -> "Term":
        other = self.like(other)
        return term(self.add, op, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A number beside a term takes its type. Integer division truncates, and `%` floors."""

    add: Form
    value: ir.Value

    __array_ufunc__ = None  # An array on its left leaves the operation to it.
    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # For integers from 0 up.
    __mod__, __matmul__ = _binary("Mod"), _binary("MatMul")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    equals, at_least, at_most = _binary("Equal"), _binary("Max"), _binary("Min")

    def __neg__(self) -> "Term":
        return self.op("Neg")

    def __invert__(self) -> "Term":
        return self.op("Not")

    def __bool__(self) -> bool:
        raise TypeError("A term has no truth until the graph runs.")

    @property
    def dtype(self) -> ir.DataType:
        assert self.value.dtype is not None
        return self.value.dtype

    @property
    def rank(self) -> int:
        assert self.value.shape is not None
        return len(self.value.shape)

    @property
    def wide(self) -> "Term":
        """The same value. What is computed from it stays FP32 in every precision."""
        return Term(self.add.wide, self.value)

    def op(self, op: str, *others: Any, **attributes: Any) -> "Term":
        return term(self.add, op, self, *others, **attributes)

    def like(self, other: Any) -> "Term":
        """Make a constant of this type from numbers. A term stays as it is."""
        if isinstance(other, Term):
            return other
        array = np.array(other, self.dtype.numpy())
        return Term(self.add, self.add.editor.constant(self.add.node, array))

    def to(self, dtype: ir.DataType) -> "Term":
        return self if self.dtype == dtype else self.op("Cast", to=int(dtype))

    def astype(self, dtype: type[np.generic]) -> "Term":
        return self.to(ir.DataType.from_numpy(np.dtype(dtype)))

    def clip(self, low: Any, high: Any) -> "Term":
        return self.at_least(low).at_most(high)

    def where(self, condition: "Term", otherwise: Any) -> "Term":
        return term(self.add, "Where", condition, self, self.like(otherwise))

    def size(self, axis: int) -> "Term":
        return self.op("Shape").take(axis)

    def sizes(self, start: int = 0, end: int | None = None) -> "Term":
        return self.op("Shape", start=start, **({} if end is None else {"end": end}))

    def volume(self, start: int = 0, end: int | None = None) -> "Term":
        """Count the elements along these axes together."""
        sizes = [self.size(axis) for axis in range(self.rank)[start:end]]
        return math.prod(sizes[1:], start=sizes[0]) if sizes else constant_term(self.add, 1)

    def count(self) -> "Term":
        """Count from 0 up to this scalar."""
        return term(self.add, "Range", self.like(0), self, self.like(1))

    def take(self, places: Any, axis: int = 0) -> "Term":
        return self.op("Gather", places, axis=axis)

    def pick(self, places: "Term") -> "Term":
        """Take from each row its own places."""
        return self.op("GatherElements", places, axis=1)

    def largest(self, count: int) -> tuple["Term", "Term"]:
        """Return the largest values along the last axis, in order, and their places."""
        values, places = self.add.several(2, "TopK", self.value, [count])
        return Term(self.add, values), Term(self.add, places)

    def joined(self, *sizes: "Term | int") -> "Term":
        return joined(self.add, sizes)

    def unsqueeze(self, *axes: int) -> "Term":
        return self.op("Unsqueeze", list(axes)) if axes else self

    def trailing(self, count: int) -> "Term":
        """Append axes of size 1."""
        return self.unsqueeze(*range(-count, 0))

    def transpose(self, *order: int) -> "Term":
        return self.op("Transpose", perm=list(order))

    def reshape(self, *sizes: "Term | int") -> "Term":
        """Reshape to these numbers, scalars and vectors in a row. None is inferred."""
        return self.op("Reshape", joined(self.add, sizes), allowzero=1)

    def reduce(self, kind: str, *axes: int) -> "Term":
        if self.add.opset < 18 and kind != "Sum":
            return self.op(f"Reduce{kind}", axes=list(axes), keepdims=0)
        return self.op(f"Reduce{kind}", list(axes), keepdims=0)


def term(add: Form, op: str, *inputs: Any, **attributes: Any) -> Term:
    values = (each.value if isinstance(each, Term) else each for each in inputs)
    return Term(add, add(op, *values, **attributes))


def constant_term(add: Form, array: Any) -> Term:
    return Term(add, add.editor.constant(add.node, array))


def joined(add: Form, sizes: Sequence[Term | int]) -> Term:
    pieces = [each.op("Reshape", [-1]) if isinstance(each, Term) else [each] for each in sizes]
    return term(add, "Concat", *pieces, axis=0)


def operands(node: ir.Node, add: Form, count: int) -> list[Any]:
    """Return the node's first inputs as terms, with None for those that it leaves out."""
    return [value and Term(add, value) for value in (*node.inputs, *[None] * count)[:count]]


def is_typed(node: ir.Node) -> bool:
    """Tell whether the types and ranks of the node's inputs are known."""
    return all(v.dtype is not None and v.shape is not None for v in node.inputs if v is not None)


def lowest(dtype: ir.DataType) -> Any:
    return -np.inf if dtype.is_floating_point() else dtype.min


def highest(dtype: ir.DataType) -> Any:
    return np.inf if dtype.is_floating_point() else dtype.max
