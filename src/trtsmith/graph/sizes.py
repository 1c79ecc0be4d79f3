"""A tidy graph's sizes, and the small tensors computed from them, as formulas of its input axes."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph import formulas as f
from trtsmith.graph.describe import bodies
from trtsmith.graph.formulas import Formula, Term
from trtsmith.graph.size_rules import RULES, Unknown, fixed, in_float32, product, rank, setting

_MOST_NUMBERS = 64  # In a tensor that is followed.
_EXACT: dict[str, Callable[..., Term]] = {
    "Abs": lambda a: f.larger(a, f.subtract(0, a)),
    "And": f.smaller,
    "Ceil": functools.partial(f.apply, np.ceil),
    "Equal": lambda a, b: f.negation(f.unequal(a, b)),
    "Floor": functools.partial(f.apply, np.floor),
    "Greater": lambda a, b: f.less(b, a),
    "GreaterOrEqual": lambda a, b: f.negation(f.less(a, b)),
    "Identity": lambda a: a,
    "Less": f.less,
    "LessOrEqual": lambda a, b: f.negation(f.less(b, a)),
    "Max": lambda *terms: functools.reduce(f.larger, terms),
    "Min": lambda *terms: functools.reduce(f.smaller, terms),
    "Neg": lambda a: f.subtract(0, a),
    "Not": f.negation,
    "Or": f.larger,
    "Round": functools.partial(f.apply, np.rint),
    "Where": f.choice,
    "Xor": f.unequal,
}
_ROUNDED: dict[str, Callable[..., Term]] = {
    "Add": f.add,
    "Cast": lambda a: a,
    "Div": f.divide,
    "Mul": f.multiply,
    "Sqrt": functools.partial(f.apply, np.sqrt),
    "Sub": f.subtract,
}
_REDUCING = {
    "ReduceMax": f.larger,
    "ReduceMin": f.smaller,
    "ReduceProd": f.multiply,
    "ReduceSum": f.add,
}
# A node that cannot run, as in a branch that is never taken, may break a rule in any of these ways.
_UNFOLLOWED = Unknown, IndexError, ValueError, ArithmeticError


class Sizes:
    """What follows from the sizes of a model's inputs alone. Axes of one name are one axis."""

    def __init__(self, model: ir.Model) -> None:
        self.axes: dict[tuple[str, int], Formula] = {}  # By input and position.
        self._named: dict[str | None, Term] = {}
        self._sizes: dict[tuple[ir.Value, int], Term] = {}
        self._numbers: dict[ir.Value, np.ndarray] = {}
        self._repeated: set[ir.Graph | None] = set()
        by_name: dict[object, Formula] = {}
        for value in model.graph.inputs:
            for index, size in enumerate(value.shape or ()):
                if not isinstance(size, int):
                    axis = by_name.setdefault(size.value or (value, index), Formula())
                    self.axes[str(value.name), index] = axis
                    self._define(value, index, axis)
        self._walk(model.graph, repeats=False)

    def size(self, value: ir.Value | None, axis: int) -> Term:
        if value is None or value.shape is None or value.graph in self._repeated:
            raise Unknown
        if isinstance(size := value.shape[axis], int):
            return float(size)
        if (term := self._sizes.get((value, axis), self._named.get(size.value))) is None:
            raise Unknown
        return term

    def numbers(self, value: ir.Value | None) -> np.ndarray:
        """Return a small tensor's values, as an array of terms."""
        return _whole(self._with_gaps(value))

    def _with_gaps(self, value: ir.Value | None) -> np.ndarray:
        if value in self._numbers:
            return self._numbers[value]
        if value is None or value.const_value is None or value.const_value.size > _MOST_NUMBERS:
            raise Unknown
        return value.const_value.numpy().astype(np.float64).astype(object)

    def _define(self, value: ir.Value, axis: int, term: Term) -> None:
        self._sizes[value, axis] = term
        if value.shape is not None and (name := getattr(value.shape[axis], "value", None)):
            self._named[name] = term

    def _walk(self, graph: ir.Graph, repeats: bool) -> None:
        if repeats:  # The shapes that a loop's body declares may hold only for its first turn.
            self._repeated.add(graph)
        for node in graph:
            for body in bodies(node):
                self._walk(body, repeats or node.op_type != "If")
            for value in node.outputs if node.op_type == "If" else node.outputs[:1]:
                if not node.domain:
                    self._follow(node, value)

    def _follow(self, node: ir.Node, value: ir.Value) -> None:
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int) and size.value not in self._named:
                with contextlib.suppress(*_UNFOLLOWED):
                    self._define(value, axis, self._size_given(node, value, axis))
        with contextlib.suppress(*_UNFOLLOWED):
            found = np.asarray(self._numbers_given(node, value), object)
            if found.size <= _MOST_NUMBERS:
                self._numbers[value] = found

    def _size_given(self, node: ir.Node, value: ir.Value, axis: int) -> Term:
        if node.op_type == "If":
            return self._either(node, value, lambda result: self.size(result, axis)).flat[0]
        if node.op_type not in RULES:
            raise Unknown
        return RULES[node.op_type](node, axis, self)

    def _either(self, node: ir.Node, value: ir.Value, read: Callable[[ir.Value], Any]) -> Any:
        branches = (node.attributes[name].value for name in ("then_branch", "else_branch"))
        then, otherwise = (read(body.outputs[value.index()]) for body in branches)
        if np.shape(then) != np.shape(otherwise):
            raise Unknown
        return _each(f.choice, self.numbers(node.inputs[0]).flat[0], then, otherwise)

    def _numbers_given(self, node: ir.Node, value: ir.Value) -> Any:
        operator, attributes = node.op_type, node.attributes
        if operator == "If":
            return self._either(node, value, self.numbers)
        if operator in ("Shape", "Size"):
            axes = range(rank(node.inputs[0]))
            axes = axes[attributes.get_int("start", 0) : attributes.get_int("end")]
            sizes = [self._size_or_none(node.inputs[0], axis) for axis in axes]
            return sizes if operator == "Shape" else product(_whole(np.array(sizes, object)).flat)
        if operator in _EXACT or operator in _ROUNDED or operator == "Mod":
            operands = map(self.numbers, node.inputs)
            return _each(_arithmetic(node), *operands)
        if operator == "Clip":
            found = self.numbers(node.inputs[0])
            for index, (name, limit) in enumerate((("min", f.larger), ("max", f.smaller)), 1):
                for bound in setting(node, self, name, index) or ():
                    found = _each(limit, found, bound)
            return found
        return self._moved(node, value)

    def _size_or_none(self, value: ir.Value | None, axis: int) -> Term | None:
        """Leave a gap for an unknown size, as the others of a shape may be all that is read."""
        with contextlib.suppress(Unknown):
            return self.size(value, axis)
        return None

    def _moved(self, node: ir.Node, value: ir.Value) -> Any:
        operator, data = node.op_type, self._with_gaps(node.inputs[0])
        axis = node.attributes.get_int("axis", 0)
        if operator == "Gather":
            indices = self.numbers(node.inputs[1])
            return data.take(np.reshape(fixed(indices.flat), indices.shape), axis)
        if operator == "Concat":
            return np.concatenate([self._with_gaps(each) for each in node.inputs], axis)
        if operator == "Transpose":
            return data.transpose(node.attributes.get_ints("perm"))
        if operator == "Slice":
            starts = fixed(setting(node, self, "starts", 1) or ())
            ends = fixed(setting(node, self, "ends", 2) or ())
            axes = fixed(setting(node, self, "axes", 3) or range(len(starts)))
            steps = fixed(setting(node, self, "steps", 4) or [1] * len(starts))
            parts = [slice(None)] * data.ndim
            for each, *bounds in zip(axes, starts, ends, steps, strict=True):
                parts[each] = slice(*bounds)
            return data[tuple(parts)]
        shape = fixed(self.size(value, index) for index in range(rank(value)))
        if operator in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
            return data.reshape(shape)
        if operator in _REDUCING and data.size and math.prod(shape) == 1:
            total = functools.reduce(_REDUCING[operator], _whole(data).flat)
            return np.full(shape, _rounding(value)(total), object)
        raise Unknown


def state_sizes(model: ir.Model) -> None:
    """Put the sizes that follow from the inputs' in place of those that ONNX could not infer.

    It loses them at the first -1 of a Reshape, which TorchScript's exports are full of. Axes with
    one formula get one name.
    """
    sizes, names = Sizes(model), dict[Term, ir.SymbolicDim]()
    for value in (*model.graph.inputs, *(each for node in model.graph for each in node.outputs)):
        if value.shape is None or value.shape.is_static():
            continue
        axes: list[int | ir.SymbolicDim] = [*value.shape]
        for index, size in enumerate(axes):
            with contextlib.suppress(Unknown):
                if not isinstance(term := sizes.size(value, index), Formula):
                    axes[index] = int(term) if 0 <= term < math.inf else size
                elif isinstance(size, ir.SymbolicDim) and size.value:
                    axes[index] = names.setdefault(term, size)
        value.shape = ir.Shape(axes)


def _whole(terms: np.ndarray) -> np.ndarray:
    if any(term is None for term in terms.flat):
        raise Unknown
    return terms


def _each(function: Callable[..., Term], *arrays: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _arithmetic(node: ir.Node) -> Callable[..., Term]:
    if node.op_type in _EXACT:
        return _EXACT[node.op_type]
    rounded, source = _rounding(node.outputs[0]), node.inputs[0]
    if node.op_type == "Mod":
        whole = np.trunc if node.attributes.get_int("fmod", 0) else np.floor
        return lambda a, b: f.subtract(a, f.multiply(f.apply(whole, f.divide(a, b)), b))
    integers = source is not None and source.dtype == node.outputs[0].dtype == ir.DataType.INT64
    if integers and node.op_type != "Div":
        return _ROUNDED[node.op_type]
    return lambda *terms: rounded(_ROUNDED[node.op_type](*terms))


def _rounding(value: ir.Value) -> Callable[[Term], Term]:
    """Return what brings a number into the value's type."""
    if value.dtype in (ir.DataType.INT32, ir.DataType.INT64):
        return functools.partial(f.apply, np.trunc)
    if value.dtype == ir.DataType.FLOAT:
        return functools.partial(f.apply, in_float32)
    if value.dtype == ir.DataType.BOOL:
        return lambda term: f.unequal(term, 0)
    if value.dtype == ir.DataType.DOUBLE:
        return lambda term: term
    raise Unknown
