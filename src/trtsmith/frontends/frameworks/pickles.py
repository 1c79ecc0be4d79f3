"""Keeping a file's pickles from running code, whichever library unpickles them."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

from trtsmith.errors import InputError

# What stored tensors and plain containers are made of.
_HARMLESS = re.compile(
    r"collections\.OrderedDict|_codecs\.encode"
    r"|(builtins|__builtin__)\.(tuple|list|dict|set|frozenset|slice|complex|bytearray)"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|torch\.(Size|device|\w+Storage|b?float\d+|u?int\d+|bool)"
    r"|torch\._utils\._rebuild_(tensor|tensor_v[23]|parameter)"
)
_guard = threading.local()


def refusal(path: object, evidence: str) -> InputError:
    return InputError(
        f"'{path}' holds pickled code ({evidence}), and loading it could run anything. "
        "If you trust the file, add --allow-pickle."
    )


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "pickle.find_class" and (refused := getattr(_guard, "refused", None)) is not None:
        name = ".".join(arguments)
        if not _HARMLESS.fullmatch(name):
            refused.append(name)
            raise PermissionError(name)


_install = functools.cache(functools.partial(sys.addaudithook, _audit))


@contextlib.contextmanager
def only_data(path: object, allow_pickle: bool) -> Iterator[None]:
    """Let pickles build only arrays and containers, unless they are allowed."""
    if allow_pickle:
        yield
        return
    _install()
    refused: list[str] = []
    _guard.refused = refused
    try:
        yield
    finally:
        _guard.refused = None
        if refused:  # Even if the library caught the hook's error, and tried something else.
            raise refusal(path, refused[0]) from None
