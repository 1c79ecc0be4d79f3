"""An engine's layers, from what TensorRT's inspector says of them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from trtsmith.graph.names import MARK

_PRECISIONS = {
    "int8": "Int8",
    "fp8": "FP8",
    "bf16": "BF16|BFloat",
    "fp16": "FP16|Half",
    "fp32": "FP32|Float",
    "int64": "Int64",
    "int32": "Int32",
    "bool": "Bool",
}
_BYTES = {"int8": 1, "fp8": 1, "bf16": 2, "fp16": 2, "int64": 8}


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str = ""
    precision: str = ""  # The narrowest among its inputs.
    tactic: str = ""
    nodes: tuple[str, ...] = ()  # The source's nodes that were fused into it.
    weight_bytes: int = 0


def nodes_in(metadata: str) -> tuple[str, ...]:
    found = re.findall(r'\[ONNX Layer: (.*?)\](?=[\x1e\x1f"]|\[ONNX|$)', metadata)
    return tuple(dict.fromkeys(name.partition(MARK)[0] for name in found))


def parse_layers(text: str) -> tuple[Layer, ...]:
    # A plan that was built without detailed verbosity gives only names.
    listed = json.loads(text, strict=False)["Layers"]
    return tuple(_layer(each) if isinstance(each, dict) else Layer(each) for each in listed)


def _layer(layer: dict[str, Any]) -> Layer:
    tensors = layer.get("Inputs") or layer.get("Outputs") or []
    formats = " ".join(str(each.get("Format/Datatype", each.get("Datatype"))) for each in tensors)
    weights = [w for w in map(layer.get, ("Weights", "Bias", "weights")) if isinstance(w, dict)]
    return Layer(
        name=layer["Name"],
        kind=layer.get("LayerType", ""),
        precision=_precision(formats),
        tactic=layer.get("TacticName", ""),
        nodes=nodes_in(layer.get("Metadata", "")),
        weight_bytes=sum(w["Count"] * _BYTES.get(_precision(w["Type"]), 4) for w in weights),
    )


def _precision(words: str) -> str:
    return next((name for name, key in _PRECISIONS.items() if re.search(rf"\b({key})", words)), "")
