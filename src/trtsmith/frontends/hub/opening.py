"""Resolves a hub's name or a saved folder into files on disk, and learns the model's facts."""

import contextlib
import functools
import logging
import mmap
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.hub_names import HubName, is_hub_name
from trtsmith.formats.options.groups import ModelOptions, ModelSpec, Pretrained
from trtsmith.formats.processor_file import METADATA_KEY, carried_processor
from trtsmith.frontends.frameworks import host
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.pretrained import SavedModel
from trtsmith.frontends.hub import adapters, trials
from trtsmith.frontends.hub.defaults import with_defaults
from trtsmith.frontends.hub.folders import PEFT, Choice, is_saved_model, saved_model
from trtsmith.frontends.hub.repository import Repository
from trtsmith.frontends.sources.hosting import leave_for, start
from trtsmith.graph.describe import input_specs
from trtsmith.graph.io import read_model
from trtsmith.tasks.data.text import prompt_of

log = logging.getLogger(__name__)


class _Located(NamedTuple):
    root: Path
    choice: Choice
    record: Pretrained


def resolve(
    source: Any, spec: ModelSpec, peers: Sequence[TensorSpec] = (), as_built: bool = False
) -> tuple[Any, ModelSpec]:
    """Return a pretrained model as a source on disk, and the spec with what its settings add.

    Any other source is returned as it is. `peers` are the inputs of a model that it is compared
    with. If that one is `as_built`, it decides the ranges and the preparation of images.
    """
    if not is_pretrained(source):
        _refuse_idle_options(spec)
        return source, _with_carried_processor(source, spec)
    root, choice, record = _locate(source, spec)
    path, spec = root / choice.path, replace(spec, pretrained=record)
    saved = SavedModel(
        choice.library,
        path=str(path if choice.library else root / (choice.settings or "")),
        files=tuple(str(root / file) for file in choice.files),
        part=spec.component,
        prompt=spec.prompt,
        trust_remote_code=spec.trust_remote_code,
        pipeline_tokenizer=choice.pipeline_tokenizer and str(root / choice.pipeline_tokenizer),
    )
    if choice.library == PEFT:
        saved, spec = _with_base(saved, spec, is_hub_name(source))
    if not choice.library:
        pretrained.chosen_part(saved, f"'{choice.path}'")
        if choice.settings is None:
            return path, spec
    stated = peers if choice.library else input_specs(read_model(path))
    log.info("Reading the model's settings")
    with contextlib.ExitStack() as stack:  # In another process, as that loads the model's library.
        child = stack.enter_context(contextlib.closing(start("Reading the model", spec.python)))
        call = functools.partial(child.call, host.attempt)
        if choice.library:
            facts = call(pretrained.describe, saved)
        else:
            facts = call(pretrained.describe_graph, saved, [each.name for each in stated])
            facts = trials.with_padding_tried(facts, path, stated)
        facts, spec = trials.consulted(
            facts, spec, functools.partial(call, pretrained.consult, saved)
        )
        inputs, spec = with_defaults(facts, spec, stated, as_built, is_graph=not choice.library)
        if not choice.library:
            return path, spec
        leave_for(saved := replace(saved, inputs=inputs), child)
        stack.pop_all()
    return saved, spec


def whole_model(source: Any, spec: ModelOptions) -> SavedModel:
    """Return a model of transformers as its files, with no part chosen."""
    found = _locate(source, spec) if is_pretrained(source) else None
    if not found or found.choice.library != "transformers":
        raise InputError(
            "A bundle is made of a model of transformers that generates, with its tokenizer. Give "
            "its hf:// name, or the folder that `save_pretrained` wrote, with any adapter merged."
        )
    return SavedModel(
        "transformers",
        path=str(found.root / found.choice.path),
        trust_remote_code=spec.trust_remote_code,
    )


def _with_base(own: SavedModel, spec: ModelSpec, from_hub: bool) -> tuple[SavedModel, ModelSpec]:
    """Make a model of an adapter. The files of both decide it."""
    root, choice, base = _locate(adapters.base_of(Path(own.path), from_hub), spec)
    adapters.require_plain_base(choice, base.name)
    folder, record = str(root / choice.path), spec.pretrained or base
    saved = replace(
        own,
        framework=choice.library,
        path=own.path if adapters.has_own_processor(Path(own.path)) else folder,
        files=(*own.files, *(str(root / file) for file in choice.files)),
        merged=(folder, own.path),
    )
    notes = (*record.notes, *base.notes, f"The LoRA adapter is merged into {base.name}.")
    return saved, replace(spec, pretrained=replace(record, notes=notes))


def is_pretrained(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and (is_hub_name(source) or is_saved_model(Path(source)))


def _refuse_idle_options(spec: ModelOptions) -> None:
    if spec.component or spec.trust_remote_code:
        flag = "--component" if spec.component else "--trust-remote-code"
        raise InputError(f"{flag} goes with an hf:// name or a saved folder. Leave it out.")


def _with_carried_processor(source: Any, spec: ModelSpec) -> ModelSpec:
    """Keep the processor of a file that `export` wrote. No other is parsed a second time."""
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
    if not is_file or Path(source).suffix.lower() != ".onnx":
        return spec
    try:
        with (
            open(source, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            has_one = content.rfind(METADATA_KEY.encode()) >= 0
    except (OSError, ValueError):  # The reader of ONNX files will say what is wrong.
        return spec
    if (
        has_one
        and not spec.cut_at
        and (processor := carried_processor(read_model(Path(source)).metadata_props))
    ):
        processor = replace(processor, takes_images=False, prompt=prompt_of(processor, spec.prompt))
        if processor.image_processor:
            trials.refuse_own_steps(processor, spec, only_stretches=False)
        processor = replace(processor, equals_its_processor=False) if spec.fit else processor
        record = Pretrained(
            str(Path(source).absolute()), processor=trials.with_pairs(processor, spec)
        )
        return replace(spec, pretrained=record)
    return spec


def _locate(source: Any, spec: ModelOptions) -> _Located:
    if is_hub_name(source):
        repository = Repository(HubName.parse(source))
        choice, name = repository.fetch_model(spec.trust_remote_code), repository.name
        record = Pretrained(str(name), name.revision, notes=choice.notes)
        return _Located(repository.folder, choice, record)
    root, choice = saved_model(Path(source), spec.trust_remote_code)
    return _Located(root, choice, Pretrained(os.path.abspath(source), notes=choice.notes))
