"""Spells commands so that this machine's shell reads them back."""

import shlex
import subprocess
import sys
from collections.abc import Iterable


def quote(word: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(word)
    quoted = subprocess.list2cmdline([word])
    # PowerShell would take these for syntax of its own.
    return f'"{quoted}"' if quoted == word and set(word) & set(",;&|<>()") else quoted


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))
