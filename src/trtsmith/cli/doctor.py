from typing import Any

import typer

import trtsmith
from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.printing)
def doctor(**shared: Any) -> None:
    """Say what is installed, what conflicts, and how to mend it."""
    if not perform("doctor", locals()).healthy:
        raise typer.Exit(trtsmith.UnavailableError.exit_status)
