"""Native code in a child process: it can be stopped at once, and its crash is only an error.

The two processes exchange pickles of our own objects over private pipes. `multiprocessing` would
import the user's main script again in the child, so it is not used.
"""

import atexit
import contextlib
import faulthandler
import gc
import json
import logging
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar

import trtsmith
from trtsmith.core.threads import raise_if_stopped
from trtsmith.errors import TrtsmithError

log = logging.getLogger(__name__)

T = TypeVar("T")

# Python puts the current folder on the path, so that goes before anything is imported. Another
# interpreter gets this package alone, and none of the others that are installed beside it.
_START = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, json
if sys.version_info < (3, 10):
    sys.exit("This is Python %d.%d, and trtsmith needs 3.10 or later." % sys.version_info[:2])
home, paths = json.loads(sys.argv.pop())
sys.path[:] = paths or sys.path
spec = importlib.util.spec_from_file_location("trtsmith", home)
sys.modules["trtsmith"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["trtsmith"])
from trtsmith.core.children import serve
serve()
"""
_NATIVE_ADVICE = "Check that memory did not run out, or try another precision or TensorRT version."
_TELLING = re.compile(r"error|fail|cannot|support|needs", re.IGNORECASE)
_PLAIN_TYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NOISE = re.compile(r"File |Error Message Summary|FatalError")


class Child:
    """A Python process that calls module-level functions for us. Its log joins ours."""

    def __init__(
        self,
        task: str,
        crash: type[TrtsmithError],
        advice: str = _NATIVE_ADVICE,
        python: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Start it. If it dies, `crash` is raised, with `task` and `advice` in its message."""
        self.task, self.crash, self.advice = task, crash, advice
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        paths = None if python else [str(entry) for entry in sys.path if entry]
        self._process = subprocess.Popen(
            [python or sys.executable, "-c", _START, json.dumps([trtsmith.__file__, paths])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = _listen(self._process.stdout)
        self._unanswered = 0

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, function: Callable[..., object], *arguments: Any) -> None:
        """Start a call that only prepares for later ones. Its result or error is dropped."""
        with contextlib.suppress(OSError):  # A dead child is noticed by the next call.
            _send(self._requests, (function, arguments))
        self._unanswered += 1

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            self.send(function, *arguments)
            while self._unanswered:
                kind, content = self._await_reply()
                self._unanswered -= 1
        except BaseException:
            self._process.kill()
            raise
        if kind == "error":
            raise content
        return content

    def _await_reply(self) -> tuple[str, Any]:
        while True:
            raise_if_stopped()
            try:
                reply = self._replies.get(timeout=0.1)
            except queue.Empty:
                continue
            if reply is None:
                raise self.crash(self._describe_death())
            if reply[0] != "log":
                return reply
            name, level, message = reply[1]
            logging.getLogger(name).log(level, "%s", message)

    def _describe_death(self) -> str:
        status = self._process.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"{self.task} crashed ({how}). {self.last_words()}{self.advice}"

    def last_words(self) -> str:
        """Return the complaints among what the child printed. All of it goes to the debug log."""
        self._stderr.seek(0)
        printed = self._stderr.read().decode(errors="replace")
        log.debug("%s", printed)
        lines = (" ".join(line.split())[:300] for line in printed.splitlines())
        telling = [line for line in lines if _TELLING.search(line) and not _NOISE.search(line)]
        said = " / ".join(list(dict.fromkeys(telling))[-3:])
        return f"It said: {said.rstrip('.')}. " if said else ""

    def dismiss(self) -> None:
        """Tell the child to end, without waiting for it."""
        with contextlib.suppress(OSError):
            self._requests.close()

    def close(self) -> None:
        self.dismiss()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=10)
        finally:
            self._process.kill()
            self._process.wait()
            self._stderr.close()


def close_all(children: Sequence[Child]) -> None:
    """Close them together, as each takes a while to unload its libraries."""
    with contextlib.ExitStack() as stack:
        for child in children:
            child.dismiss()
            stack.callback(child.close)


class _Pickler(pickle.Pickler):
    """Sends arrays as bytes, as the child's NumPy may be too old for the pickles of ours."""

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray and value.dtype.name in _PLAIN_TYPES:
            content = numpy.ascontiguousarray(value).reshape(-1).view("u1")
            return _array, (pickle.PickleBuffer(content), value.dtype.str, value.shape)
        return NotImplemented


def _array(content: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy

    return numpy.frombuffer(content, dtype).reshape(shape)


def _send(pipe: IO[bytes], message: Any) -> None:
    _Pickler(pipe, protocol=5).dump(message)
    pipe.flush()


def _listen(pipe: IO[bytes], at_end: Callable[[], None] = lambda: None) -> queue.SimpleQueue:
    """Queue the pipe's messages from a thread, and None once it closes."""
    messages: queue.SimpleQueue = queue.SimpleQueue()

    def pump() -> None:
        try:
            with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    messages.put(pickle.load(pipe))
        finally:
            at_end()
            messages.put(None)

    threading.Thread(target=pump, daemon=True).start()
    return messages


def serve() -> None:
    """Answer the parent's requests, until it closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What native code prints must not land among the replies.
    faulthandler.enable()
    # Searching a framework's objects for cycles took a third of a short child's time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    sending, busy, orphaned = threading.Lock(), threading.Event(), threading.Event()

    def reply(kind: str, content: Any) -> None:
        with sending, contextlib.suppress(BrokenPipeError):
            _send(replies, (kind, content))

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reply("log", (record.name, record.levelno, record.getMessage()))

    def stop_if_orphaned() -> None:
        orphaned.set()
        if busy.is_set():
            os._exit(1)

    logger = logging.getLogger("trtsmith")
    logger.addHandler(Forward())
    logger.setLevel(logging.DEBUG)
    requests = _listen(os.fdopen(os.dup(0), "rb"), stop_if_orphaned)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Nor may a user's code read the requests.
    while request := requests.get():
        busy.set()
        if orphaned.is_set():  # The parent ended while this process was starting.
            return
        try:
            outcome = "result", request[0](*request[1])
        except TrtsmithError as error:
            outcome = "error", error
        except Exception:
            outcome = "error", RuntimeError(traceback.format_exc())
        busy.clear()
        reply(*outcome)
