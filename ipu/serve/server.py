"""Listening, loading the model meanwhile, and stopping."""

from __future__ import annotations

import ipaddress
import os
import signal
import socket
import threading
from typing import Any, Callable

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ipu.errors import Error
from ipu.serve.completions import Completions
from ipu.serve.detection import DetectionRoutes
from ipu.serve.errors import Refused
from ipu.serve.gate import Gate
from ipu.serve.open_inference import OpenInference
from ipu.serve.service import Served, Service
from ipu.serve.speech import Speech

_STOPS = (signal.SIGTERM, signal.SIGINT)
_KEEP_ALIVE = 75  # seconds: longer than load balancers keep an idle connection, so that they close it first


def application(service: Service) -> Gate:
    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def unknown(scope: Scope, receive: Receive, send: Send) -> None:
        advice = f" Use {service.model.usage}." if service.model else ""
        raise Refused(f"There is nothing at {scope['path']}.{advice}", 404)

    protocols: Any = (OpenInference(service), Completions(service), Speech(service), DetectionRoutes(service))
    routes = [*(route for protocol in protocols for route in protocol.routes), Route("/metrics", metrics)]
    router = Router(routes, redirect_slashes=False, default=unknown)

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = router  # with this, Starlette raises its errors and leaves their form to the gate
        await router(scope, receive, send)

    return Gate(routed, service)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise Error(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    return socket.socket(family, kind, protocol, bound.detach())  # asyncio turns Nagle off only if it is told "TCP"


class Server(uvicorn.Server):
    """Once it is told to stop, it takes no more requests, and gives those that it has `grace` seconds."""

    def __init__(self, service: Service, grace: int = 60) -> None:
        config = uvicorn.Config(
            application(service),
            lifespan="off",
            ws="none",
            interface="asgi3",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=grace,
        )
        super().__init__(config)
        self._service = service

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.failure is not None


def serve(service: Service, load: Callable[[], Served], host: str, port: int, grace: int) -> None:
    """Answer until SIGTERM or Ctrl-C. The health checks answer while the model loads."""

    def loading() -> None:
        try:
            model = load()
        except BaseException as error:
            service.failure = error
        else:
            service.model = model
            service.metrics.ready.set(1)
            service.note(model.summary)
            service.note(f"Ready: {service.name!r} answers at {model.usage}.")

    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        server = Server(service, grace)
        for stop in _STOPS:  # uvicorn raises the signal again after it has finished
            signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
        service.note(f"Listening on http://{f'[{address}]' if ':' in address else address}:{port}")
        if service.key is None and not ipaddress.ip_address(address.partition("%")[0]).is_loopback:
            service.note("Anyone who can reach this port can use the model. Set IPU_API_KEY to ask for a key.")
        threading.Thread(target=loading, name="ipu-load", daemon=True).start()
        server.run([listener])
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_DFL)
    if service.failure is not None:
        raise service.failure
    if service.model is None:
        os._exit(0)  # a compile cannot be interrupted, and Python cannot end in an orderly way around one
    service.model.close()
