import contextlib
import logging
import os
import socket
from dataclasses import dataclass
from typing import Any

from trtsmith.api.load import load
from trtsmith.core.files import PathLike
from trtsmith.core.progress import logging_at
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.options.commands import PredictSpec, ServeSpec
from trtsmith.formats.options.options import takes

log = logging.getLogger(__name__)

KEY = "TRTSMITH_API_KEY"
_GRACE = 30  # Seconds, for a client that has not finished sending when the server is to stop.


@dataclass(frozen=True)
class ServeResult:
    url: str
    ran_on: str
    requests: int


@takes(ServeSpec)
def serve(model: PathLike, **options: Any) -> ServeResult:
    """Answer texts, pictures or audio over HTTP, until SIGTERM or Ctrl-C.

    It needs the extra `serve`. If `TRTSMITH_API_KEY` is set, every request but that for /health
    must have it as its bearer token.
    """
    spec, key = ServeSpec.of(options), os.environ.get(KEY)
    if key is not None and not key.strip():
        raise InputError(
            f"{KEY} is empty, which would let anybody in. Give it a value, or unset it."
        )
    try:
        import uvicorn

        from trtsmith.serving.gate import Gate
        from trtsmith.serving.routes import Routes
    except ImportError as error:
        raise UnavailableError(
            f"Serving needs more packages ({error}): pip install 'trtsmith[serve]'"
        ) from error
    with (
        _listening(spec) as listener,
        load(model, device=spec.device, plugins=spec.plugins, sizes=spec.sizes or None) as runner,
    ):
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        routes = Routes(runner, spec.part(PredictSpec).given())
        gate = Gate(routes.app(), key and key.strip(), host, spec.max_request, spec.max_queue)
        if gate.is_open_to_all:
            log.warning(
                "Anybody who reaches %s can use the model. Set %s to require a key.", url, KEY
            )
        log.info("Serving at %s, on %s", url, runner.device)
        quiet: Any = {"log_level": "error", "log_config": None, "lifespan": "off", "ws": "none"}
        server = uvicorn.Server(uvicorn.Config(gate, timeout_graceful_shutdown=_GRACE, **quiet))
        # It finishes its requests, and then raises the signal again.
        with contextlib.suppress(KeyboardInterrupt), logging_at(logging.ERROR, "trtsmith.tasks"):
            server.run([listener])
        return ServeResult(url, runner.device, gate.requests)


def _listening(spec: ServeSpec) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in spec.host else socket.AF_INET
        listener = socket.create_server((spec.host, spec.port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(
            f"Nothing can listen at {spec.host}, port {spec.port}: {error}. "
            "Give another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
