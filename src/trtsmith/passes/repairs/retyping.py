"""Giving every tensor of one type another."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir


def values_of(model: ir.Model, dtype: ir.DataType) -> Iterator[ir.Value]:
    for graph in model.graphs():
        made = (value for node in graph for value in node.outputs)
        yield from (
            v for v in (*graph.inputs, *graph.initializers.values(), *made) if v.dtype == dtype
        )


def retype(values: Collection[ir.Value], new: ir.DataType) -> None:
    """Change the values' type, also in weights and in the attributes that choose it."""
    for value in values:
        old = value.dtype
        if value.const_value is not None:
            value.const_value = _converted(value.const_value, new)
        if node := value.producer():
            for name, attribute in node.attributes.items():
                if name in ("to", "dtype", "output_datatype") and attribute.value == old:
                    node.attributes[name] = ir.AttrInt64(name, int(new))
                elif name == "value" and attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _converted(attribute.value, new))
        value.type = _holding(value.type, new)  # Setting `dtype` would change clones too.


def _holding(kind: ir.TypeProtocol | None, new: ir.DataType) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_holding(kind.elem_type, new))
    return ir.TensorType(new)


def _converted(tensor: ir.TensorProtocol, new: ir.DataType) -> ir.TensorProtocol:
    array = tensor.numpy()
    narrows = new.itemsize < array.itemsize
    if narrows and new.is_floating_point():  # A mask's "lowest value" must stay finite.
        array = np.where(np.isinf(array), array, np.clip(array, new.min, new.max))
    return ir.tensor(np.asarray(array).astype(new.numpy()), name=tensor.name)


def bound_names(values: Collection[ir.Value], model: ir.Model) -> list[str | None]:
    """Name those among the model's inputs and outputs."""
    return [value.name for value in (*model.graph.inputs, *model.graph.outputs) if value in values]
