"""Finding a model's weights in a checkpoint that may nest them, or prefix their names."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trtsmith.errors import InputError


def _state_dicts(content: Any, route: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    if hasattr(content, "state_dict"):  # A whole model, which only --allow-pickle lets in.
        content = content.state_dict()
    if isinstance(content, Mapping) and route.count("/") < 4:
        if tensors := {str(k): v for k, v in content.items() if hasattr(v, "shape")}:
            yield route, tensors
        for key, part in content.items():
            yield from _state_dicts(part, f"{route}/{key}" if route else str(key))


def _readings(
    state: Mapping[str, Any], wanted: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the state under each prefix that leads to one of the model's names."""
    plain = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    cuts = ((key, at + 1) for key in plain for at, char in enumerate(key) if char == ".")
    for prefix in dict.fromkeys(["", *(key[:at] for key, at in cuts if key[at:] in wanted)]):
        yield prefix, {k.removeprefix(prefix): v for k, v in plain.items() if k.startswith(prefix)}


def find_state(
    content: Any, needed: Mapping[str, Any], optional: Collection[str], path: str, key: str | None
) -> dict[str, Any]:
    """Find the one state dict that has just the `needed` tensors, in their shapes.

    `key` chooses among several.
    """
    names = {*needed, *optional}
    found = {
        f"{route}/{prefix.rstrip('.')}".strip("/"): state
        for route, whole in _state_dicts(content)
        for prefix, state in _readings(whole, names)
    }
    if key is not None:
        chosen = {place: s for place, s in found.items() if f"{place}/".startswith(f"{key}/")}
        if not chosen:
            raise InputError(f"'{path}' has no weights under {key!r}. Use one of {list(found)}.")
        found = chosen
    if not found:
        raise InputError(f"'{path}' holds no tensors. Give the file with the model's weights.")
    faults = {place: _faults(state, needed, names) for place, state in found.items()}
    fitting = [place for place in found if not faults[place]]
    if len(fitting) == 1:
        return found[fitting[0]]
    if fitting:
        raise InputError(
            f"'{path}' holds several sets of weights for this model: {fitting}. "
            f"Choose one, as in --weights {path}:{fitting[-1]}."
        )
    nearest = max(found, key=lambda place: len(found[place].keys() & names))
    raise InputError(
        f"The weights in '{path}' do not fit the model: {'; '.join(faults[nearest])}. "
        "Check that the factory builds the network that was trained."
    )


def _faults(state: Mapping[str, Any], needed: Mapping[str, Any], names: set[str]) -> list[str]:
    groups = {
        "missing": [repr(name) for name in needed if name not in state],
        "unexpected": [repr(name) for name in state if name not in names],
        "of another shape": [
            f"{name!r} is {tuple(state[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in needed.items()
            if name in state and tuple(state[name].shape) != tuple(tensor.shape)
        ],
    }
    return [f"{len(some)} {kind} ({', '.join(some[:3])})" for kind, some in groups.items() if some]
