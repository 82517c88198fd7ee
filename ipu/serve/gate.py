"""What every request goes through: the key, the limits, the metrics, and errors in its protocol's form."""

from __future__ import annotations

import asyncio
import hmac
import logging
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ipu.runtime.device import is_device_lost
from ipu.serve.errors import Refused, is_bad_input
from ipu.serve.service import Service
from ipu.serve.web import json_response, too_large

_WITHOUT_KEY = ("/v2/health/live", "/v2/health/ready", "/health")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LINGER = 2  # seconds
_LEFT = 499  # as nginx logs it
_log = logging.getLogger("uvicorn.error")


def refusal_for(error: Exception, service: Service) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, HTTPException):
        return Refused(f"{error.detail.rstrip('.')}.", error.status_code)
    if is_bad_input(error):
        return Refused(str(error))
    _log.error("A request failed", exc_info=error)
    if is_device_lost(error):
        service.failure = error
    return Refused(f"The server failed with {type(error).__name__}. Its log has the cause.", 500)


def openai_error(refusal: Refused) -> dict[str, object]:
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class _Exchange:
    """The two directions of one request."""

    def __init__(self, service: Service, receive: Receive, send: Send) -> None:
        self._service, self._receive, self._send = service, receive, send
        self._received, self._uploading = 0, True
        self.status: int | None = None

    async def receive(self) -> Message:
        if not self._uploading:
            return await self._receive()
        try:
            message = await asyncio.wait_for(self._receive(), self._service.upload_timeout)
        except asyncio.TimeoutError:
            raise Refused(f"No more of the body came for {self._service.upload_timeout:g} s.", 408) from None
        self._received += len(message.get("body", b""))
        self._uploading = message.get("more_body", False)
        if self._received > self._service.max_body:
            raise too_large(self._service.max_body)
        return message

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)

    async def refuse(self, response: Response) -> None:
        """Answer at once, and then let the upload end: a socket that is closed with unread data loses the answer."""
        await self.send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._discard(), _LINGER)
        await self.send({"type": "http.response.body"})

    async def _discard(self) -> None:
        while self._uploading:
            self._uploading = (await self._receive()).get("more_body", False)


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        service.metrics.queued.set_function(lambda: service.taken)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, exchange, metrics = time.perf_counter(), _Exchange(self._service, receive, send), self._service.metrics
        try:
            await self._admit(scope, exchange)
        except ClientDisconnect:
            exchange.status = _LEFT
        except Exception as error:
            if exchange.status is not None:
                raise
            refusal = refusal_for(error, self._service)
            content = openai_error(refusal) if scope["path"].startswith("/v1/") else {"error": str(refusal)}
            headers = getattr(error, "headers", None) or _HEADERS.get(refusal.status)
            await exchange.refuse(json_response(content, refusal.status, headers))
        finally:
            route = getattr(scope.get("endpoint"), "__name__", "none")  # never the path, which a client chooses
            metrics.requests.labels(route, exchange.status or _LEFT).inc()
            metrics.latency.labels(route).observe(time.perf_counter() - start)

    async def _admit(self, scope: Scope, exchange: _Exchange) -> None:
        service, headers = self._service, Headers(scope=scope)
        if service.key is not None and scope["path"] not in _WITHOUT_KEY:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), service.key.encode()):
                raise Refused("Send the API key as `Authorization: Bearer KEY`.", 401, code="invalid_api_key")
        if int(headers.get("content-length", 0)) > service.max_body:
            raise too_large(service.max_body)
        if scope["method"] != "POST":
            return await self._app(scope, exchange.receive, exchange.send)
        if service.taken >= service.max_queue:
            raise Refused(f"The queue is full, with {service.max_queue} requests. Try again shortly.", 429)
        service.taken, service.last_taken = service.taken + 1, time.monotonic()
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            service.taken -= 1
