"""What every command does around its job: progress, the result, errors and the exit status."""

import contextlib
import importlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer

import trtsmith
from trtsmith.core.records import to_json
from trtsmith.errors import ToleranceError, TrtsmithError

_INTERRUPTED = 130
_STOPPING = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")


def perform(
    command: str,
    leading: Sequence[Any],
    keywords: Callable[[], dict[str, Any]],
    as_json: bool,
    debug: bool,
    verbose: bool | None = None,
) -> None:
    """Call the command's function, print its result, and exit with the status that it earns.

    `verbose` is None for a command that always prints all that it has.
    """
    from trtsmith.cli import terminal

    try:
        with _terminable(), terminal.showing_progress(debug, every_step=verbose is not False):
            result = getattr(trtsmith, command)(*leading, **keywords())
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            terminal.say(terminal.open_console(stderr=True), "Interrupted.")
        raise typer.Exit(_INTERRUPTED) from None
    except Exception as error:
        if debug:
            traceback.print_exc()
        message, status = _describe(error)
        document: dict[str, Any] = {"error": {"type": type(error).__name__, "message": message}}
        if isinstance(error, ToleranceError) and error.verification:
            document["verification"] = error.verification
            if not as_json:
                _view("verification")(terminal.open_console(), error.verification)
        if as_json:
            typer.echo(to_json(document))
        terminal.say(terminal.open_console(stderr=True), f"error: {message}", "red")
        raise typer.Exit(status) from None
    if as_json:
        typer.echo(to_json(result))
    else:
        _view(command)(terminal.open_console(), result, *([] if verbose is None else [verbose]))
    if command == "verify" and not result.passed:
        typer.echo(
            "error: A candidate misses its tolerance or its metric. The report says where.",
            err=True,
        )
        raise typer.Exit(ToleranceError.exit_status)
    if command == "make" and not result.passed:
        typer.echo("error: Not every model could be built. The report says why.", err=True)
        raise typer.Exit(max(model._status for model in result.models))
    if command == "doctor" and not result.healthy:
        raise typer.Exit(trtsmith.UnavailableError.exit_status)


def _view(name: str) -> Any:
    """Import the function that shows a result only now, so that `doctor` needs no NumPy."""
    module = {"doctor": "terminal", "inspect": "facts"}.get(name, "views")
    return getattr(importlib.import_module(f"trtsmith.cli.{module}"), f"show_{name}")


def _describe(error: Exception) -> tuple[str, int]:
    if isinstance(error, TrtsmithError):
        return str(error), error.exit_status
    if isinstance(error, ImportError):
        return f"A package is missing or broken ({error}). Run `trtsmith doctor`.", 3
    if isinstance(error, MemoryError):
        return "This machine ran out of memory. Use a smaller range or fewer samples.", 3
    return (
        f"trtsmith failed unexpectedly ({type(error).__name__}: {error}). "
        "Run it again with --debug, and report the traceback."
    ), 2


@contextlib.contextmanager
def _terminable() -> Iterator[None]:
    """Treat signals that would end the process like Ctrl-C, so that files and children go too.

    One that is ignored, as under nohup, stays so.
    """
    known = (each for each in signal.Signals if each.name in _STOPPING)
    fatal = [each for each in known if signal.getsignal(each) == signal.SIG_DFL]

    def handle(handler: Any) -> None:
        for each in fatal if threading.current_thread() is threading.main_thread() else ():
            signal.signal(each, handler)

    def interrupt(*_: object) -> None:
        handle(lambda *_: None)  # A hangup often comes twice, and must not cut the cleaning short.
        raise KeyboardInterrupt

    handle(interrupt)
    try:
        yield
    finally:
        handle(signal.SIG_DFL)
