"""The reverse proxy on `serve`'s port: it serves reports/ at /reports/, and forwards every other path to Dagster.

Dagster's webserver has no public API for serving additional files.
"""

import asyncio
import contextlib
import http.client
import os
from collections.abc import Iterable
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets import Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from icu_fairness.orchestration.standalone.report_files import REPORTS_URL_PATH, ReportStaticFiles

_WEBSOCKET_PATH = "/graphql"  # Dagster's one websocket, over which a run's page gets its events
# These apply to a single connection, or are set by each server, so they are not forwarded.
_HOP_BY_HOP_HEADERS = {"connection", "content-length", "date", "keep-alive", "server", "transfer-encoding", "upgrade"}

HOST = "127.0.0.1"
REPORTS_ENV_VAR, DAGSTER_PORT_ENV_VAR = "ICU_FAIRNESS_REPORTS", "ICU_FAIRNESS_DAGSTER_PORT"
# Prevents DNS rebinding: a web page could point its own host name at loopback, and then read the responses.
_ALLOWED_HOSTS = [HOST, "localhost", "[::1]"]


def create_app_from_environment() -> Starlette:
    """Create the app from the variables that `serve` sets. This is uvicorn's `--factory`."""
    return create_proxy_app(Path(os.environ[REPORTS_ENV_VAR]), int(os.environ[DAGSTER_PORT_ENV_VAR]))


def create_proxy_app(reports_directory: Path, dagster_port: int) -> Starlette:
    prefix = REPORTS_URL_PATH.rstrip("/")
    return Starlette(
        routes=[
            Route(prefix, RedirectResponse(REPORTS_URL_PATH)),
            Mount(prefix, ReportStaticFiles(reports_directory)),
            *_build_proxy_routes(HOST, dagster_port),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=_ALLOWED_HOSTS)],
    )


def _build_proxy_routes(host: str, port: int) -> list[BaseRoute]:
    """Build the routes that forward to Dagster at `host` and `port`. They match every path, so they must come last."""

    async def forward_request(request: Request) -> Response:
        body = await request.body()
        try:
            return await run_in_threadpool(_send_upstream_request, host, port, request, body)
        except (OSError, http.client.HTTPException):
            return PlainTextResponse("The Dagster UI is starting.", status_code=503, headers={"Refresh": "3"})

    async def forward_websocket(browser: WebSocket) -> None:
        upstream_url = f"ws://{host}:{port}{_WEBSOCKET_PATH}"
        subprotocols = [Subprotocol(name) for name in browser.scope["subprotocols"]]
        with contextlib.suppress(OSError, WebSocketException):  # the UI reconnects automatically
            async with connect(upstream_url, subprotocols=subprotocols or None, proxy=None, max_size=None) as dagster:
                await browser.accept(dagster.subprotocol)
                await _forward_messages(browser, dagster)
        with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the browser may have closed it first
            await browser.close()

    return [
        WebSocketRoute(_WEBSOCKET_PATH, forward_websocket),
        Route("/{path:path}", forward_request, methods=["GET", "POST"]),
    ]


def _send_upstream_request(host: str, port: int, request: Request, body: bytes) -> Response:
    target = request.scope["raw_path"]
    if query := request.scope["query_string"]:
        target += b"?" + query
    with contextlib.closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request(
            request.method, target.decode("latin-1"), body, _filter_forwarded_headers(request.headers.items())
        )
        response = connection.getresponse()
        return Response(response.read(), response.status, _filter_forwarded_headers(response.getheaders()))


def _filter_forwarded_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name.lower() not in _HOP_BY_HOP_HEADERS}


async def _forward_messages(browser: WebSocket, dagster: ClientConnection) -> None:
    """Copy messages both ways, until either side closes."""

    async def send_to_dagster() -> None:
        async for text in browser.iter_text():
            await dagster.send(text)

    async def send_to_browser() -> None:
        while True:
            await browser.send_text(await dagster.recv(decode=True))

    tasks = [asyncio.create_task(send_to_dagster()), asyncio.create_task(send_to_browser())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
