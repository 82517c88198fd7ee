"""Reading a request's body, writing JSON, and noticing a client that has left."""

from __future__ import annotations

import asyncio
import zlib
from typing import Any, Awaitable, Callable, TypeVar

import pydantic_core
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ipu.limits import in_units
from ipu.serve.errors import Refused

T = TypeVar("T")
_BRIEF_BYTES = 2**18  # work on fewer is quicker than handing it to a thread
_MOST_FIELDS = 64
_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def too_large(limit: int, when: str = "") -> Refused:
    return Refused(f"The body{when} is over the limit of {in_units(limit)}, which --max-body sets.", 413)


async def aside(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Work on `size` bytes without keeping other requests waiting."""
    return function(*arguments) if size < _BRIEF_BYTES else await run_in_threadpool(function, *arguments)


async def read_body(request: Request, limit: int) -> bytes:
    """Inflated, if it came compressed. The gate has limited what was sent, and `limit` is for what that becomes."""
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding != "identity" and encoding not in _WINDOWS:
        raise Refused(f"The Content-Encoding {encoding!r} is not supported. Use gzip, deflate or none.", 415)
    body = await request.body()
    return body if encoding == "identity" else await run_in_threadpool(_inflated, body, encoding, limit)


def _inflated(body: bytes, encoding: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(_WINDOWS[encoding])
    try:
        content = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refused(f"The body is not {encoding}: {error}.") from None
    if len(content) > limit:
        raise too_large(limit, ", once inflated,")
    if not inflater.eof or inflater.unused_data:
        raise Refused(f"The body is not one whole {encoding} stream.")
    return content


async def read_form(request: Request) -> list[tuple[str, str | bytes]]:
    """Each field, with a file as its bytes. A file's name is never looked at."""
    try:
        async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
            return [(name, x if isinstance(x, str) else await x.read()) for name, x in form.multi_items()]
    except ValueError as error:
        raise Refused(f"The body is not a valid form: {error}.") from None


def parse_json(text: bytes) -> Any:
    """NaN and Infinity are read, since Triton's clients write them."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=True)
    except ValueError as error:
        raise Refused(f"The request is not valid JSON: {error}.") from None


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """The result of `work`, which is cancelled if the client leaves first. The body must have been read."""
    result, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        leaving.cancel()
