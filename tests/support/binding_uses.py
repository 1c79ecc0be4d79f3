"""Lists our uses of TensorRT that its bindings do not offer. Run it with those on the path.

A use is a name under `api`, or an attribute of a variable that is named after its class.
"""

import ast
import json
import re
import sys
from pathlib import Path

CLASSES = {
    "builder": "Builder", "config": "IBuilderConfig", "network": "INetworkDefinition",
    "parser": "OnnxParser", "e": "ParserError", "profile": "IOptimizationProfile",
    "tensor": "ITensor", "t": "ITensor", "layer": "ILayer", "cache": "ITimingCache",
    "_runtime": "Runtime", "engine": "ICudaEngine", "context": "IExecutionContext",
    "execution": "IExecutionContext", "inspector": "EngineInspector", "refitter": "Refitter",
    "reader": "OnnxParserRefitter",
}  # fmt: skip
# In these files a variable of such a name is ours.
OURS = {"runtime/timing.py": {"context", "layer"}}
FILES = [
    "compile/configuring.py",
    "compile/worker.py",
    "runtime/loaded_plan.py",
    "runtime/refit.py",
    "runtime/shape_context.py",
    "runtime/timing.py",
    "runtime/unsized.py",
    "runtime/tensorrt/flavour.py",
    "runtime/tensorrt/plugins.py",
]


def dotted(node, file):
    """The path of an attribute within the bindings, or None."""
    owner = getattr(node, "value", None)
    if not isinstance(node, ast.Attribute):
        return None
    name = getattr(owner, "attr", None) or getattr(owner, "id", None)
    if name == "api":
        return node.attr
    if name in CLASSES and name not in OURS.get(file, ()):
        return f"{CLASSES[name]}.{node.attr}"
    return (
        (above := dotted(owner, file))
        and above[0].isupper()
        and "." not in above
        and f"{above}.{node.attr}"
    )


def counts(function):
    """The numbers of arguments that pybind11's signatures allow, beside `self`."""
    for listed in re.findall(r"(?m)^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__ or ""):
        parameters = re.findall(
            r"(?:^|, )(\w+): ([^:]*?)(?=, \w+: |$)",
            re.sub(r"<.*?>", "_", listed).replace("::", "."),
        )
        taken = [kind for name, kind in parameters if name != "self"]
        yield from range(sum(" = " not in kind for kind in taken), len(taken) + 1)


def faults(api, source):
    binary = Path(api.tensorrt.__file__).read_bytes()
    for file in FILES:
        tree = ast.parse((source / file).read_text())
        calls = {call.func: call for call in ast.walk(tree) if isinstance(call, ast.Call)}
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and node.bases and dotted(node.bases[0], file):
                names = [getattr(each, "name", None) or each.targets[0].id for each in node.body]
                yield from (f"callback {n}" for n in names if f"{n}\0".encode() not in binary)
            if not (path := dotted(node, file)) or "__" in path:
                continue
            found = api
            for name in path.split("."):
                found = getattr(found, name, None)
            if found is None:
                yield path
            elif node in calls and not any(isinstance(a, ast.Starred) for a in calls[node].args):
                allowed = set(counts(found.__init__ if isinstance(found, type) else found))
                if len(calls[node].args) + len(calls[node].keywords) not in allowed:
                    yield f"signature of {path}"


if __name__ == "__main__":
    import tensorrt_bindings

    print(json.dumps(sorted(set(faults(tensorrt_bindings, Path(sys.argv[1]))))))
