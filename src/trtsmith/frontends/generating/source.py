"""The model itself: what its library writes, and the modules that become a bundle's parts."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from trtsmith.core import trees
from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.generation import Generation
from trtsmith.frontends.frameworks.adapter import reading
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.pretrained import SavedModel
from trtsmith.frontends.frameworks.libraries.transformers import load_whole
from trtsmith.frontends.frameworks.libraries.transformers_facts import load_tokenizer
from trtsmith.frontends.generating import parts, settings
from trtsmith.frontends.generating.choice import Choice, Draw, in_whole_blocks
from trtsmith.runtime.runner import Runner
from trtsmith.runtime.token_loop import Request, TokenLoop
from trtsmith.verification.generated import Expected

_ADVICE = "Check that transformers loads it with its tokenizer and its processor."


class GeneratingModel:
    def __init__(
        self, saved: SavedModel, batch: int, max_tokens: int | None, max_input_tokens: int | None
    ) -> None:
        with reading(saved.path, _ADVICE), pretrained.offline(), _quietly():
            model, missing = load_whole(saved)
            self._model = model = model.eval().float().requires_grad_(False)
            self._extractor = settings.extractor_of(model, saved)
            self._tokenizer = load_tokenizer(saved)
            self.generation: Generation = settings.generation_of(
                model, self._tokenizer, self._extractor, batch, max_tokens, max_input_tokens
            )
        self.title = f"{type(model).__name__} of transformers {transformers.__version__}"
        state = model.state_dict()
        self._invented = sorted(n for n in missing if n in state and state[n].is_floating_point())
        for name in self._invented:  # Any use of them then shows.
            state[name].fill_(np.nan)
        self._written: dict[tuple[int, bool], tuple[Any, Expected]] = {}

    def expected(self, item: Any, timed: bool) -> Expected:
        """Prepare a text, a sound or a picture with the library, and have it `generate`, once."""
        if (key := (id(item), timed)) not in self._written:
            self._written[key] = item, self._generated(item, timed)  # The item keeps its id taken.
        return self._written[key][1]

    def _generated(self, item: Any, timed: bool) -> Expected:
        own, inputs = self.generation, self._inputs(item)
        how = {"max_new_tokens": own.max_tokens, "return_dict_in_generate": True, "use_cache": True}
        if own.speech:
            how |= {"return_timestamps": timed, "force_unique_generate_call": True}
        with torch.no_grad(), _quietly():
            found = self._model.generate(**inputs, **how, do_sample=False, output_scores=True)
        tokens = found["sequences"][0].tolist()
        start, added = tokens[: -len(found["scores"])], tokens[-len(found["scores"]) :]
        unended = added[:-1] if added[-1] in own.ends else added
        text = self._tokenizer.decode(unended, skip_special_tokens=True)
        return Expected(start, added, text)

    def logits(self, item: Any, tokens: Sequence[int]) -> np.ndarray:
        """Return the logits after each of the decoder's tokens, from one call with no cache."""
        inputs = {"input_ids": torch.tensor([tokens])}
        if self.generation.start is not None:
            inputs = {**self._inputs(item), "decoder_input_ids": inputs["input_ids"]}
        with torch.no_grad(), _quietly():
            logits = self._model(**inputs, use_cache=False).logits[0].numpy()
        if self._invented and np.isnan(logits).any():
            raise InputError(
                f"The files lack {len(self._invented)} of the model's weights, such as "
                f"{self._invented[0]!r}, so its text would be random. Give a trained model."
            )
        return logits

    def _inputs(self, item: Any) -> dict[str, torch.Tensor]:
        own, name = self.generation, self._model.main_input_name
        if own.speech:
            made = self._extractor(item, sampling_rate=own.speech.rate, return_tensors="pt")
        elif own.image_processor:
            made = self._extractor(item, return_tensors="pt")
        elif own.chat_template:
            made = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": item}],
                add_generation_prompt=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            made = self._tokenizer(item, return_tensors="pt")
        return {key: made[key] for key in (name, "attention_mask") if key in made}

    def loop(self, example: Request, precision: str, batch: int) -> TokenLoop:
        """Return the parts as they run in PyTorch. Each is a `Part`."""
        own, model = replace(self.generation, batch=batch), self._model
        cached_as = torch.float16 if precision == "fp16" else torch.float32
        given = {name: np.stack([each] * own.first_batch) for name, each in example.inputs.items()}
        advice = "Its attention must keep its keys and values in a plain Cache of transformers."
        with reading(self.title, advice), torch.no_grad(), _quietly():
            if own.start is None:
                first = Part(parts.Prompt(model, own.places, cached_as), given)
                encoded, blank = None, {}
            else:
                first = Part(encoder := parts.Encoder(model, own.start, cached_as), given)
                result, cache = encoder.run(first.tensors(given))
                encoded = (own.batch, *result.encoder_last_hidden_state.shape[1:])
                blank = {
                    "state.logits": np.zeros_like(in_whole_blocks(result.logits[:, -1]).numpy())
                }
                held = cache.self_attention_cache.for_steps(own.places, cached_as)
                blank |= {f"state.{name}": np.zeros_like(t.numpy()) for name, t in held.items()}
            copies = own.batch // own.first_batch
            known = {name: each.repeat(copies, 0) for name, each in (blank | first.example).items()}
            choice = Choice(own, model.generation_config)
            shared, for_draw, for_step = _controls(own)
            read = ["state.logits", *["given.padding"] * choice.reads_padding]
            draw = Part(Draw(choice), _ordered(shared | for_draw | {n: known[n] for n in read}))
            step = Part(parts.Step(model, choice, encoded), _ordered(shared | for_step | known))
            return TokenLoop(own, first, draw, step)


class Part(Runner):
    """A module, called with arrays by the names that its export will have."""

    def __init__(self, module: torch.nn.Module, example: Arrays) -> None:
        self.module = module.eval()
        self.example = self(example)  # Its outputs for those inputs.
        self.inputs, self.outputs = _specs(example), _specs(self.example)

    @staticmethod
    def tensors(inputs: Arrays) -> dict[str, Any]:
        return pretrained.nested({name: torch.from_numpy(each) for name, each in inputs.items()})

    def __call__(self, inputs: Any) -> Arrays:
        with torch.no_grad():
            found = trees.flatten(self.module(**self.tensors(inputs)), trees.dotted)[1]
        return {name: tensor.numpy() for name, tensor in found.items()}

    def close(self) -> None:
        """The model is not its own."""


def _specs(arrays: Arrays) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, each.dtype.name, each.shape) for name, each in arrays.items())


def _controls(own: Generation) -> tuple[Arrays, Arrays, Arrays]:
    """Make the inputs that `TokenLoop` fills in: of both the draw and the step, and of each."""

    def numbers(*names: str) -> Arrays:
        return {name: np.zeros((own.batch, 1), np.int64) for name in names}

    shared = numbers("state.place", "given.begin", "given.earliest_end")
    shared |= numbers("given.timed") if own.speech else {}
    for_draw: Arrays = {
        "given.sampling": np.zeros((own.batch, 3), np.float32),
        "given.draws": np.zeros((own.batch, own.places), np.float32),
    }
    tokens: Arrays = {"state.tokens": np.zeros((own.batch, own.places), np.int64)}
    return tokens | shared, for_draw, numbers("state.broken", "given.drawn")


def _ordered(inputs: Arrays) -> Arrays:
    return dict(sorted(inputs.items(), key=lambda item: item[0].startswith("given")))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the library's advice on its own arguments, and its progress bars."""
    logs = transformers.logging
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logs.set_verbosity, logs.get_verbosity())
        logs.set_verbosity_error()
        if logs.is_progress_bar_enabled():
            stack.callback(logs.enable_progress_bar)
            logs.disable_progress_bar()
        yield
