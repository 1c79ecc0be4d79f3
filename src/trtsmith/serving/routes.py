"""Turns requests into items for `predict`. None of them names a path or an address."""

import base64
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import anyio.to_thread
import numpy as np
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from trtsmith.errors import InputError, TrtsmithError
from trtsmith.formats.options.groups import Generating
from trtsmith.formats.processor import EMBEDDING, TRANSCRIPT, Processor
from trtsmith.runtime.generator import TextGenerator
from trtsmith.runtime.runner import Runner
from trtsmith.serving.gate import Refusal
from trtsmith.tasks.contract import Answer
from trtsmith.tasks.data.items import require_items
from trtsmith.tasks.data.text import prompt_of, tokenizer_of
from trtsmith.tasks.generating.jobs import LIMIT
from trtsmith.tasks.generating.subtitles import FORMATS, subtitles
from trtsmith.tasks.results.writers import json_answers

_THREADS, _MOST_ITEMS = 64, 2048
_PER_REQUEST = (
    "prompt",
    "truncate",
    "columns",
    "overlap",
    *(o.name for o in Generating.declared()),
)


class Routes:
    def __init__(self, model: Runner, options: Mapping[str, Any]) -> None:
        """`options` are those of `predict`."""
        self._model, self._options = model, options
        self._processor = processor = model._processor or Processor()
        require_items(processor, model.inputs, "Serve it in Triton, with `trtsmith package`.")
        prompt_of(processor, options.get("prompt"))
        model.predict([], **options)  # It refuses the options that no request could use.

    def app(self) -> Starlette:
        routes = [Route("/predict", self._predict, methods=["POST"])]
        if self._processor.task == EMBEDDING and self._processor.reads == "text":
            routes.append(Route("/v1/embeddings", self._embeddings, methods=["POST"]))
        if self._processor.task == TRANSCRIPT:
            routes.append(Route("/v1/audio/transcriptions", self._transcription, methods=["POST"]))
        known: Any = dict.fromkeys(
            (Refusal, TrtsmithError, HTTPException, ClientDisconnect), _refuse
        )
        return Starlette(routes=routes, exception_handlers=known)

    @functools.cached_property
    def _threads(self) -> anyio.CapacityLimiter:
        return anyio.CapacityLimiter(_THREADS)

    async def _in_thread(self, work: Any, *given: Any) -> Response:
        return await anyio.to_thread.run_sync(work, *given, limiter=self._threads)

    def _answers(self, items: Sequence[Any], **options: Any) -> list[Answer]:
        if len(items) > _MOST_ITEMS:
            raise Refusal(413, f"A request may have {_MOST_ITEMS} inputs. Split it.")
        return self._model.predict(items, **{**self._options, **options})

    async def _predict(self, request: Request) -> Response:
        kind = request.headers.get("content-type", "").lower()
        return await self._in_thread(self._answer_body, await request.body(), kind)

    def _answer_body(self, body: bytes, kind: str) -> Response:
        takes_text = self._processor.reads == "text"
        if kind.startswith("text/plain") if takes_text else not body.lstrip().startswith(b"{"):
            answers = self._answers([body])
        else:
            given = _parsed(body, "inputs", _PER_REQUEST)
            if not isinstance(items := given.pop("inputs"), list):
                raise InputError('"inputs" is no list. Write {"inputs": [...]}.')
            answers = self._answers(items if takes_text else list(map(_file, items)), **given)
        listed = b",".join(json_answers(self._model, answers))
        return Response(b'{"answers":[%s]}' % listed, media_type="application/json")

    async def _embeddings(self, request: Request) -> Response:
        return await self._in_thread(self._embed, await request.body())

    def _embed(self, body: bytes) -> Response:
        given = _parsed(body, "input", ("model", "encoding_format", "dimensions", "user", "prompt"))
        texts = [given["input"]] if isinstance(given["input"], str) else given["input"]
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise InputError(
                '"input" takes a text or a list of them, and no tokens. Send the texts.'
            )
        if (form := given.get("encoding_format", "float")) not in ("float", "base64"):
            raise InputError('"encoding_format" takes float or base64.')
        answers = self._answers(texts, **{key: given[key] for key in given.keys() & {"prompt"}})
        vectors = [answer["embedding"] for answer in answers]
        if vectors and given.get("dimensions", size := len(vectors[0])) != size:
            raise InputError(f'The model gives {size} dimensions. Leave "dimensions" out.')
        if form == "base64":
            vectors = [
                base64.b64encode(np.array(each, "<f4").tobytes()).decode() for each in vectors
            ]
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
        tokenizer = tokenizer_of(self._processor.tokenizer, self._processor.longest or 0)
        usage = dict.fromkeys(
            ("prompt_tokens", "total_tokens"), sum(map(len, tokenizer.encode_batch_fast(texts)))
        )
        named = str(given.get("model", "")).encode(errors="replace").decode()
        return JSONResponse({"object": "list", "data": data, "model": named, "usage": usage})

    async def _transcription(self, request: Request) -> Response:
        async with request.form(max_files=1) as form:
            generates = isinstance(self._model, TextGenerator)
            steering = ("language", "temperature") if generates else ()
            chunking = ("chunking_strategy",) if generates else ()
            _require_known(form, ("file", "model", "response_format", *steering, *chunking))
            if form.get("chunking_strategy", "auto") != "auto":
                raise InputError('The only "chunking_strategy" is auto. Give that, or none.')
            if not isinstance(file := form.get("file"), UploadFile):
                raise InputError('The form has no "file". Send the audio under that name.')
            timed = ("verbose_json", *FORMATS) if generates else ()
            if (kind := form.get("response_format", "json")) not in ("json", "text", *timed):
                lacks = "" if timed else "There are no timestamps. "
                known = " or ".join(("json", "text", *timed))
                raise InputError(f'{lacks}Use the "response_format" {known}.')
            options: dict[str, Any] = {"timestamps": True} if kind in timed else {}
            options |= {key: form[key] for key in steering if key in form}
            options |= {"chunked": True} if "chunking_strategy" in form else {}
            return await self._in_thread(self._transcribe, await file.read(), kind, options)

    def _transcribe(self, sound: bytes, kind: str, options: Mapping[str, Any]) -> Response:
        (answer,) = self._answers([sound], **options)
        headers = {"x-reached-max-tokens": "true"} if LIMIT in answer else None
        if kind in FORMATS:
            return PlainTextResponse(subtitles(answer["segments"], kind), headers=headers)
        if kind == "text":
            return PlainTextResponse(answer["text"], headers=headers)
        shown = {key: answer[key] for key in ("text", LIMIT) if key in answer}
        if kind == "verbose_json":
            shown["segments"] = [{"id": n, **each} for n, each in enumerate(answer["segments"])]
            shown |= {"duration": answer["seconds"], "language": answer.get("language")}
        return JSONResponse(shown, headers=headers)


def _parsed(body: bytes, needed: str, optional: Collection[str]) -> dict[str, Any]:
    try:
        given = json.loads(body)
    except (RecursionError, ValueError) as error:
        raise InputError(f'The body is not JSON: {error}. Write {{"{needed}": [...]}}.') from error
    if not isinstance(given, dict) or given.get(needed) is None:
        raise InputError(f'The body has no "{needed}". Write {{"{needed}": [...]}}.')
    given = {key: value for key, value in given.items() if value is not None}
    _require_known(given, (needed, *optional))
    return given


def _require_known(given: Collection[str], known: Collection[str]) -> None:
    if unknown := [key for key in given if key not in known]:
        raise InputError(
            f"{unknown[0][:50]!r} would have no effect here. Use only {', '.join(known)}."
        )


def _file(item: Any) -> bytes:
    try:
        return base64.b64decode(
            item.partition(",")[2] if item.startswith("data:") else item, validate=True
        )
    except (AttributeError, ValueError) as error:
        raise InputError(
            "An input is not a file's content in base64. Send that, as no path is opened."
        ) from error


def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail).response()
    if not isinstance(error, Refusal):
        error = Refusal(
            400 if isinstance(error, InputError | ClientDisconnect) else 500, str(error)
        )
    return error.response()
