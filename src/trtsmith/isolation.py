"""Native code in a child process: it can be stopped at once, and its crash is only an error.

The two processes exchange pickles of our own objects over private pipes. `multiprocessing` would
import the user's main script again in the child, so it is not used.
"""

import contextlib
import faulthandler
import json
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any, TypeVar

from trtsmith.errors import TrtsmithError

log = logging.getLogger(__name__)

T = TypeVar("T")

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from trtsmith.isolation import serve; serve()"
)


class Child:
    """A Python process that calls module-level functions for us. Its log joins ours."""

    def __init__(self, task: str, crash: type[TrtsmithError]) -> None:
        """If the child dies, `crash` is raised with a message that starts with `task`."""
        self._task, self._crash = task, crash
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, json.dumps([str(entry) for entry in sys.path])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = _listen(self._process.stdout)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            with contextlib.suppress(OSError):  # A dead child is noticed below.
                _send(self._requests, (function, arguments))
            kind, content = self._await_reply()
        except BaseException:
            self._process.kill()
            raise
        if kind == "error":
            raise content
        return content

    def _await_reply(self) -> tuple[str, Any]:
        while True:
            try:
                reply = self._replies.get(timeout=0.1)
            except queue.Empty:
                continue
            if reply is None:
                raise self._crash(self._describe_death())
            if reply[0] != "log":
                return reply
            name, level, message = reply[1]
            logging.getLogger(name).log(level, "%s", message)

    def _describe_death(self) -> str:
        status = self._process.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._stderr.seek(0)
        log.debug("%s", self._stderr.read().decode(errors="replace"))
        return (
            f"{self._task} crashed ({how}). Check that memory did not run out, or try another "
            "precision or TensorRT version; --debug shows its last words."
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=10)
        finally:
            self._process.kill()
            self._process.wait()
            self._stderr.close()


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, protocol=5)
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
    """The child's main loop."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What native code prints must not land among the replies.
    faulthandler.enable()
    sending, busy = threading.Lock(), threading.Event()

    def reply(kind: str, content: Any) -> None:
        with sending, contextlib.suppress(BrokenPipeError):
            _send(replies, (kind, content))

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reply("log", (record.name, record.levelno, record.getMessage()))

    def stop_if_orphaned() -> None:
        if busy.is_set():
            os._exit(1)

    logger = logging.getLogger("trtsmith")
    logger.addHandler(Forward())
    logger.setLevel(logging.DEBUG)
    requests = _listen(os.fdopen(os.dup(0), "rb"), stop_if_orphaned)
    while request := requests.get():
        busy.set()
        try:
            outcome = "result", request[0](*request[1])
        except TrtsmithError as error:
            outcome = "error", error
        except Exception:
            outcome = "error", RuntimeError(traceback.format_exc())
        busy.clear()
        reply(*outcome)
