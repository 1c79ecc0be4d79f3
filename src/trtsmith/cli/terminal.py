"""Printing to a terminal or a pipe. Names from a model are only ever plain text."""

import contextlib
import logging
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtsmith.core.progress import DETAIL, GRAPH_LIBRARIES, logging_at

_SILENT_SECONDS = 60


def plain(text: object) -> str:
    """Escape control characters, which could otherwise drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def open_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):  # A legacy code page cannot spell every name.
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def say(console: Console, text: object, style: str = "") -> None:
    """Print lines: wrapped at spaces on a terminal, and whole into a pipe, for searching."""
    for line in plain(text).split("\n"):
        if console.is_terminal:
            indent = " " * (len(line) - len(line.lstrip()) + 2)
            line = textwrap.fill(
                line,
                console.width,
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        console.print(Text(line, style), soft_wrap=True)


def notes(console: Console, remarks: Iterable[str]) -> None:
    for remark in remarks:
        say(console, f"Note: {remark}", "yellow")


def show_doctor(console: Console, diagnosis: Any) -> None:
    """Print it unwrapped, so that the commands can be copied."""
    for line in diagnosis.lines():
        console.print(Text(plain(line)), soft_wrap=True)


def table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A header that starts with `>` marks a column of numbers."""
    grid = Table(box=None, pad_edge=False, header_style="dim", collapse_padding=True)
    for header in headers:
        if header.startswith(">"):
            grid.add_column(header[1:], justify="right", no_wrap=True, overflow="fold")
        else:
            grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(cell).replace("\n", "\\n")) for cell in row))
    console.print(grid)


@contextlib.contextmanager
def showing_progress(debug: bool, every_step: bool = True) -> Iterator[None]:
    """Show the library's log on standard error: a live line on a terminal, else a line a step.

    Without `every_step`, a line comes only after a long silence.
    """
    console = open_console(stderr=True)
    console.file = (
        console.file
    )  # An export on one thread redirects the stream that another logs to.
    live = progress.Progress(
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description} {task.fields[detail]}", markup=False),
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=debug or not console.is_terminal,
    )
    task, last_line = live.add_task("Starting", total=None, detail=""), time.monotonic()

    class Show(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            nonlocal task, last_line
            message = plain(record.getMessage())
            if record.levelno >= logging.WARNING:
                say(console, f"warning: {message}", "yellow")
            elif live.disable:
                is_due = every_step or time.monotonic() - last_line > _SILENT_SECONDS
                if debug or (record.levelno == logging.INFO and is_due):
                    last_line = time.monotonic()
                    say(console, message)
            elif record.levelno == logging.INFO:
                live.remove_task(task)
                task = live.add_task(message, total=None, detail="")
            else:
                total, done = vars(record).get("total"), vars(record).get("done")
                live.update(task, total=total, completed=done, detail=f"({message})")

    logger, handler = logging.getLogger("trtsmith"), Show()
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_at(logging.DEBUG if debug else DETAIL, "trtsmith"))
        if not debug:
            stack.enter_context(logging_at(logging.CRITICAL, *GRAPH_LIBRARIES))
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        if not live.disable:
            stack.enter_context(live)
        yield
