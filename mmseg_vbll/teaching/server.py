"""Serve the page of `teach` on the loopback address, to whoever has its token."""

import base64
import errno
import hashlib
import os
import re
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import FrameType

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.runs.viewer import assemble_page
from mmseg_vbll.teaching.routes import api_routes
from mmseg_vbll.teaching.session import Session

DEFAULT_PORT = 8765
MAX_REQUEST_BYTES = 2**20
_ADDRESS = "127.0.0.1"
# Any port, since an SSH tunnel may start from another one.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SCRIPTS = ("requests", "outbox", "outlines", "canvas", "view", "list", "classes", "questions", "progress", "main")
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}


def listen(port: int | None) -> socket.socket:
    """A socket on the loopback address. With no `port`, it takes the default one or else any that is free."""
    if port is not None and not 0 <= port < 2**16:
        raise ConfigError(f"--port is {port}, but a port is a number up to 65535.")
    try:
        return socket.create_server((_ADDRESS, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        cause = "another program uses it" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise ConfigError(f"Port {port} cannot be opened: {cause}. Give another --port, or none.") from error


def _refusal(request: Request, token: str) -> tuple[str, int] | None:
    """The message and status for a request that must not reach the session."""
    headers = request.headers
    host = headers.get("host", "")
    # A web site can point its own name at 127.0.0.1, but its requests then carry that name.
    if not _LOCAL_HOST.fullmatch(host):
        return "teach answers only as 127.0.0.1 or localhost. From another machine, use an SSH tunnel.", 403
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return "teach answers only its own page.", 403
    # There is no cookie, which a browser would also send to every other port of this machine.
    given = headers.get("authorization", "").removeprefix("token ") or request.query_params.get("token", "")
    if not secrets.compare_digest(given.encode(), token.encode()):
        return "Open the whole address that `mmseg-vbll teach` printed. Its token is new at each start.", 403
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return f"A request must state its length, of at most {MAX_REQUEST_BYTES:,} bytes.", 413
    return None


def _page() -> HTMLResponse:
    """The page as one file. Its policy lets it run only its own script, and reach only this server."""
    html = assemble_page(Path(__file__).with_name("page"), _SCRIPTS)
    script = html.partition("<script>")[2].rpartition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src blob: data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


class PageServer(uvicorn.Server):
    """Serves one session on a socket from `listen`. `on_ready` gets the page's address, with its token."""

    def __init__(self, session: Session, sock: socket.socket, on_ready: Callable[[str], None]) -> None:
        self._token, self._on_ready = secrets.token_urlsafe(24), on_ready
        self.url = f"http://{_ADDRESS}:{sock.getsockname()[1]}/?token={self._token}"
        app = Starlette(
            routes=[Route("/", lambda request: _page()), Mount("/api", routes=api_routes(session, self.stop))],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._guard)],
        )
        # With no `log_config`, uvicorn leaves the process's logging alone, and prints only its warnings.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", limit_concurrency=200, timeout_graceful_shutdown=10
        )
        super().__init__(config)

    async def _guard(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        refusal = _refusal(request, self._token)
        response = PlainTextResponse(*refusal) if refusal else await call_next(request)
        response.headers.update(_HEADERS)
        return response

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready(self.url)

    def stop(self) -> None:
        """Finish the requests that have begun, and let `run` return."""
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn would raise the signal again once it has stopped, before the caller could save the model.
        self.stop()


def serve(session: Session, sock: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Run a `PageServer` until Ctrl-C, SIGTERM or the page's Stop button."""
    server = PageServer(session, sock, on_ready)
    # In a thread of its own, since a notebook already runs an event loop in this one.
    with server.capture_signals(), ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, [sock])
        # On Windows, Ctrl-C cannot interrupt a wait that has no end.
        while not running.done():
            wait([running], timeout=0.5)
    running.result()
