"""Named runners that are one model."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.core.state import refuse_state
from trtsmith.core.tensors import TensorSpec, by_name
from trtsmith.errors import InputError
from trtsmith.formats.bundle import CHAIN, INDEX, Index
from trtsmith.formats.records import Verified
from trtsmith.runtime.runner import Runner


class Bundle(Runner):
    """It takes what no earlier part gives, and gives what no later part takes."""

    parts: Mapping[str, Runner]

    def __init__(self, folder: Path, index: Index, load: Callable[[Path], Runner]) -> None:
        if index.task != CHAIN:
            raise InputError(
                f"The bundle '{folder}' is for the task {index.task!r}, which this trtsmith does "
                "not know. Upgrade trtsmith."
            )
        with contextlib.ExitStack() as stack:
            files = index.models_in(folder)
            self.parts = {name: stack.enter_context(load(file)) for name, file in files.items()}
            self._connect()
            self._opened = stack.pop_all()
        self._files = [folder / INDEX, *files.values()]
        self._files += (file for part in self.parts.values() for file in part._files)

    def _connect(self) -> None:
        parts = list(self.parts.values())
        taken, made, unread = dict[str, TensorSpec](), set[str](), dict[str, TensorSpec]()
        for part in parts:
            refuse_state(part.inputs, "a bundle", "Load that part by itself.")
            for spec in part.inputs:
                unread.pop(spec.name, None)
                if spec.name not in made:
                    taken.setdefault(spec.name, spec)
            made.update(spec.name for spec in part.outputs)
            unread |= {spec.name: spec for spec in part.outputs}
        self.inputs, self.outputs = tuple(taken.values()), tuple(unread.values())
        later = {n: axes for part in parts[:0:-1] for n, axes in part.profiles[0].items()}
        self.profiles = tuple({n: (later | each)[n] for n in taken} for each in parts[0].profiles)
        self.precision = ", ".join(dict.fromkeys(part.precision for part in parts))
        self.device = "; ".join(dict.fromkeys(part.device for part in parts))
        self.is_engine = all(part.is_engine for part in parts)
        apart = all(part._verified and part._verified.independent_samples for part in parts)
        self._carried_ranges = Verified(self.profiles, apart)
        if steps := parts[0]._steps:  # How files become its inputs.
            self._carried_steps = replace(steps, decoding=None, labels=())

    def __call__(self, inputs: Any) -> dict[str, Any]:
        known = dict(by_name(inputs, self.inputs))
        for name, part in self.parts.items():
            try:
                known |= part({spec.name: known[spec.name] for spec in part.inputs})
            except InputError as error:
                raise InputError(f"Part {name!r}: {error}") from error
        return {spec.name: known[spec.name] for spec in self.outputs}

    def close(self) -> None:
        self._opened.close()
