"""What every request passes first: the key, the limits, and the counting."""

import asyncio
import hmac
import ipaddress
import time
from urllib.parse import urlsplit

import prometheus_client as prometheus
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PATIENCE = 30  # Seconds without a byte of a request's body.


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> Response:
        """It has the form of OpenAI's errors."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        message = str(self).encode(errors="backslashreplace").decode()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse({"error": {"message": message, "type": kind}}, self.status, headers)


class Gate:
    def __init__(
        self, app: ASGIApp, key: str | None, host: str, most_bytes: int, most_open: int
    ) -> None:
        self._app, self._key, self._most_bytes, self._most_open = app, key, most_bytes, most_open
        self._is_local, self._open, self.requests = _is_loopback(host), 0, 0
        self.is_open_to_all = not (key or self._is_local)
        self._registry = own = prometheus.CollectorRegistry()
        self._count = prometheus.Counter(
            "trtsmith_requests", "By status.", ["status"], registry=own
        )
        self._seconds = prometheus.Histogram(
            "trtsmith_request_seconds", "To the answer.", registry=own
        )
        gauge = prometheus.Gauge("trtsmith_open_requests", "Waiting or running.", registry=own)
        gauge.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health":
            await JSONResponse({"status": "ok"})(scope, receive, send)
            return
        start = time.perf_counter()

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._count.labels(message["status"]).inc()
                self._seconds.observe(time.perf_counter() - start)
                self.requests += 1
            await send(message)

        try:
            self._admit(Headers(scope=scope))
            if scope["path"] == "/metrics":
                text = prometheus.generate_latest(self._registry)
                await Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)(
                    scope, receive, send
                )
                return
            if self._open >= self._most_open:
                raise Refusal(503, f"{self._open} requests are open, the limit. Try again soon.")
            self._open += 1
            try:
                await self._app(scope, self._limited(receive), counting)
            finally:
                self._open -= 1
        except Refusal as refusal:
            await refusal.response()(scope, receive, counting)

    def _admit(self, headers: Headers) -> None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if not (scheme.lower() == "bearer" and is_right):
                raise Refusal(401, "Send the server's key, as 'Authorization: Bearer KEY'.")
        elif self._is_local and not _names_this_machine(headers.get("host", "localhost")):
            # A web page could otherwise reach it through a name of its own.
            raise Refusal(403, "With no key, only localhost is served. Set TRTSMITH_API_KEY.")

    def _limited(self, receive: Receive) -> Receive:
        size = 0

        async def limited() -> Message:
            nonlocal size
            try:
                message = await asyncio.wait_for(receive(), _PATIENCE)
            except asyncio.TimeoutError:
                raise Refusal(408, "The request's body did not arrive. Send it again.") from None
            if (size := size + len(message.get("body", b""))) > self._most_bytes:
                raise Refusal(413, f"A request may have {self._most_bytes:,} bytes. Split it.")
            return message

        return limited


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _names_this_machine(header: str) -> bool:
    try:
        return (host := urlsplit(f"//{header}").hostname or "") == "localhost" or _is_loopback(host)
    except ValueError:
        return False
