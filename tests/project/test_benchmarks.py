"""The benchmarks are too slow to run here, and call our internals. These hold them to those."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*.py"))
FRAMEWORKS = {"torch", "paddle", "tensorflow", "keras", "diffusers", "transformers"}


@pytest.mark.frameworks
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_it_can_be_imported(script):
    try:
        module = importlib.import_module(script.stem)
    except ModuleNotFoundError as error:
        if error.name not in FRAMEWORKS:
            raise
        pytest.skip(f"needs {error.name}")
    assert Path(module.__file__) == script


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_its_calls_fit_our_signatures(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    ours = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trtsmith")
        for alias in node.names
    } | {"trtsmith": "trtsmith"}
    assert all(pkgutil.resolve_name(name) is not None for name in ours.values())
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        first, dot, rest = (name := ast.unparse(call.func)).partition(".")
        if first in ours and "(" not in name:
            signature = inspect.signature(pkgutil.resolve_name(ours[first] + dot + rest))
            leading = [each for each in call.args if not isinstance(each, ast.Starred)]
            keywords = {each.arg: each for each in call.keywords if each.arg}
            is_whole = len(leading) + len(keywords) == len(call.args) + len(call.keywords)
            (signature.bind if is_whole else signature.bind_partial)(*leading, **keywords)
