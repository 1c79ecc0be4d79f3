"""What is known while a graph is padded: which axes are, and which numbers are their sizes."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings.operands import operands
from trtsmith.passes.lowerings.padding.lengths import (
    ARITHMETIC,
    Length,
    Term,
    Unpaddable,
    Writer,
    is_natural,
    varies,
)

Lengths = dict[int, Term]  # By axis.
MOST_TERMS = 16
_REDUCING = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_RESHAPING = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_WHOLE = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL


def rank(value: ir.Value) -> int:
    if value.shape is None:
        raise Unpaddable(f"the number of axes of {value.name!r} is not known")
    return len(value.shape)


def fixed(value: ir.Value | None) -> list[int]:
    if (array := constant(value)) is None:
        raise Unpaddable("its axes or settings are not constant")
    return array.ravel().tolist()


class Walk:
    def __init__(self, form: Form, bounds: Mapping[str, int]) -> None:
        self.add, self.bounds = Writer(form), bounds
        self.padded: dict[ir.Value, Lengths] = {}
        self.needs: dict[str, tuple[int, ir.Value]] = {}  # By node, its bound and what it needed.
        self.sizes: set[ir.Value] = set()  # The small tensors with a term that varies.
        self.choices: set[ir.Node] = set()  # Each stands for one result of an If.
        self._terms: dict[ir.Value, list[Term]] = {}

    def lengths(self, value: ir.Value | None) -> Lengths:
        return dict(self.padded.get(value, {})) if value else {}

    def pad(self, value: ir.Value, lengths: Mapping[int, Term]) -> ir.Value:
        if varying := {axis: term for axis, term in lengths.items() if varies(term)}:
            self.padded[value] = varying
        return value

    def length(self, value: ir.Value, axis: int) -> Term:
        axis %= rank(value)
        if (term := self.lengths(value).get(axis)) is not None:
            return term
        if value.shape is not None and isinstance(size := value.shape[axis], int):
            return size
        held = self.add("Shape", value, start=axis, end=axis + 1)
        return Length(held, held)

    def shape(self, value: ir.Value) -> list[Term]:
        return [self.length(value, axis) for axis in range(rank(value))]

    def product(self, terms: Iterable[Term]) -> Term:
        factors: list[Term] = [1, *terms]
        return functools.reduce(functools.partial(self.add.apply, "Mul"), factors)

    def bounds_of(self, terms: Sequence[Term]) -> ir.Value:
        return self.add("Concat", *map(self.add.bound, terms), axis=0)

    def counts_of(self, terms: Sequence[Term]) -> ir.Value:
        return self.add("Concat", *map(self.add.count, terms), axis=0)

    def masked(self, value: ir.Value, axes: Iterable[int], filling: Any = 0) -> ir.Value:
        """Put a known value in the padding of these axes."""
        lengths, total, result = self.lengths(value), rank(value), value
        for axis in sorted(lengths.keys() & set(axes)):
            filled = self.add.filled(lengths[axis], total - axis - 1)
            if value.dtype is None:
                raise Unpaddable(f"the type of {value.name!r} is not known")
            if value.dtype != ir.DataType.BOOL:
                result = self.add("Where", filled, result, np.array(filling, value.dtype.numpy()))
            elif filling:
                result = self.add("Or", result, self.add("Not", filled))
            else:
                result = self.add("And", result, filled)
        return self._like(result, value, lengths)

    def cleared(self, value: ir.Value, filling: Any = 0) -> ir.Value:
        return self.masked(value, self.lengths(value), filling) if value in self.padded else value

    def fitted(self, value: ir.Value, axis: int, wanted: Term) -> ir.Value:
        """Give an axis another's room. Its count is the same, or it is 1 and gets repeated."""
        own, add = self.length(value, axis), self.add
        if own == wanted or not (varies(own) or varies(wanted)):
            return value
        last = add("Max", add("Sub", add.count(own), 1), 0)
        result = add("Gather", value, add("Min", add.places(wanted), last), axis=axis)
        return self._like(result, value, self.lengths(value) | {axis: wanted}, changed=axis)

    def _like(self, new: ir.Value, old: ir.Value, lengths: Lengths, changed: int = -1) -> ir.Value:
        if new is not old:
            sizes = [None if i == changed else n for i, n in enumerate(old.shape or ())]
            new.shape, new.type = ir.Shape(sizes), old.type
        return self.pad(new, lengths)

    def shared(self, terms: Iterable[Term]) -> Term:
        """Return the length of axes that are broadcast together."""
        first, *rest = [term for term in dict.fromkeys(terms) if term != 1] or [1]
        if settled := [term for term in (first, *rest) if isinstance(term, int)]:
            return settled[0]
        add, count, bound = self.add, self.add.count(first), self.add.bound(first)
        for term in rest:
            count = add("Where", add("Equal", count, 1), add.count(term), count)
            bound = add("Max", bound, add.bound(term))
        return Length(count, bound)

    def align(
        self, node: ir.Node, places: Sequence[int], axes: Iterable[int], more: Sequence[Term] = ()
    ) -> Lengths:
        """Broadcast these inputs, and the shape `more`, along axes that count from the end."""
        found: Lengths = {}
        for back in axes:
            values = {i: v for i in places if (v := node.inputs[i]) and rank(v) >= -back}
            stated = [more[back]] if len(more) >= -back else []
            if any(map(varies, stated)) or any(
                rank(v) + back in self.lengths(v) for v in values.values()
            ):
                own = {index: self.length(value, back) for index, value in values.items()}
                found[back] = wanted = self.shared([*own.values(), *stated])
                for index, value in values.items():
                    if own[index] != 1:
                        node.replace_input_with(
                            index, self.fitted(value, rank(value) + back, wanted)
                        )
        return found

    def limited(self, node: ir.Node, count: ir.Value, bound: int) -> Length:
        """Hold a count to a bound, and have the plan tell when that is passed."""
        self.needs[str(node.name)] = bound, count
        return Length(self.add("Min", count, bound), self.add.value([bound]))

    def terms(self, value: ir.Value) -> list[Term]:
        """Return the numbers of a scalar or a short vector, such as a shape."""
        if value not in self._terms:
            node, add = value.producer(), self.add
            if value.const_value is not None:
                return [int(each) for each in fixed(value)]
            if (found := self.followed(node) if node else None) is None:
                if value in self.padded or (size := _size(value)) is None:
                    raise Unpaddable(f"the length of {value.name!r} is not known")
                flat = add("Reshape", add.integers(value), [-1])
                numbers = (add("Gather", flat, [index]) for index in range(size))
                found = [Length(each, each, False) for each in numbers]
            self._terms[value] = found
        return self._terms[value]

    def marked_count(self, node: ir.Node) -> Length | None:
        """Recognise the sum of a mask, which exporters use as the length of what it selects."""
        cast = operands(node, 1)[0].producer() if node.op_type == "ReduceSum" else None
        mask, result = (
            operands(cast, 1)[0] if cast and cast.op_type == "Cast" else None,
            node.outputs[0],
        )
        if not mask or mask.dtype != ir.DataType.BOOL or mask.shape is None or mask in self.padded:
            return None
        if result.dtype != ir.DataType.INT64 or _size(result) != 1:
            return None
        count = self.add("ReduceSum", self.add("Reshape", node.inputs[0], [-1]))
        return Length(count, self.add.bound(self.product(self.shape(mask))))

    def followed(self, node: ir.Node) -> list[Term] | None:
        """Work out what a node makes of shapes, if it is one that keeps the order of sizes."""
        op, given = node.op_type, operands(node, len(node.inputs))
        if op in ("Shape", "Size") and not node.domain and given[0].shape is not None:
            shape, attributes = self.shape(given[0]), node.attributes
            shape = shape[attributes.get_int("start", 0) : attributes.get_int("end")]
            return shape if op == "Shape" else [self.product(shape)]
        taken = [value for value in given if value is not None]
        small = all(
            _size(v) is not None and v not in self.padded for v in (*taken, node.outputs[0])
        )
        if node.domain or not small or any(value.dtype not in _WHOLE for value in taken):
            return None
        try:
            return self._computed(node, op, given)
        except (Unpaddable, IndexError, ZeroDivisionError):  # Its result is then no size.
            return None

    def _computed(self, node: ir.Node, op: str, given: list[Any]) -> list[Term] | None:
        if op in _RESHAPING:
            to_truth = node.outputs[0].dtype == ir.DataType.BOOL != given[0].dtype
            return None if to_truth else self.terms(given[0])
        if op == "Concat":
            return [term for value in given for term in self.terms(value)]
        if op == "Gather":
            return [self.terms(given[0])[index] for index in fixed(given[1])]
        if op == "Slice" and not any(each and fixed(each) != [1] for each in given[4:]):
            return self.terms(given[0])[fixed(given[1])[0] : fixed(given[2])[0]]
        if (
            op in _REDUCING
            and _size(given[0])
            and not node.attributes.get_int("noop_with_empty_axes")
        ):
            step = functools.partial(self.add.apply, _REDUCING[op])
            return [functools.reduce(step, self.terms(given[0]))]
        if op not in ARITHMETIC | {"Equal", "Where"}:
            return None
        size = _size(node.outputs[0]) or 0
        columns = zip(*((self.terms(value) * size)[:size] for value in given), strict=True)
        return [self._combined(op, *column) for column in columns]

    def _combined(self, op: str, first: Term, *others: Term) -> Term:
        """Combine numbers. Equal and Where are for the test of -1 that PyTorch's `expand` has."""
        if op in ARITHMETIC:
            return functools.reduce(functools.partial(self.add.apply, op), others, first)
        if op == "Where" and isinstance(first, int):
            return others[0] if first else others[1]
        known = isinstance(other := others[0], int) and (
            isinstance(first, int) or (other < 0 and is_natural(first))
        )
        if op == "Equal" and known:
            return int(first == other)
        add = self.add
        if any(map(varies, (first, *others))):
            raise Unpaddable("it compares sizes")
        left = add("Greater", add.count(first), 0) if op == "Where" else add.count(first)
        result = add.integers(add(op, left, *map(add.count, others)))
        return Length(result, result, False)

    def stand_in(self, value: ir.Value, terms: list[Term]) -> ir.Value:
        """Compute the true numbers of a tensor of sizes."""
        assert value.dtype is not None
        shape = [len(terms)] if value.shape is None or len(value.shape) else []
        if all(isinstance(term, int) for term in terms):
            return self.add.value(np.array(terms, value.dtype.numpy()).reshape(shape))
        flat = self.add("Reshape", self.counts_of(terms), shape)
        return self.add("Cast", flat, to=int(value.dtype))

    def remember(self, value: ir.Value, terms: list[Term]) -> None:
        self._terms[value] = terms
        if any(map(varies, terms)):
            self.sizes.add(value)


def _size(value: ir.Value) -> int | None:
    """Count the elements of a scalar or a short vector."""
    shape = value.shape
    if shape is None or not shape.is_static() or len(shape) > 1:
        return None
    return size if (size := math.prod(shape.numpy())) <= MOST_TERMS else None
