"""Serves the live page over HTTP, to those who have its token.

The token travels in the fragment of the printed address and then in a header, so it reaches no log and no `Referer`.
There is no cookie, since a browser would also send one to a tracing backend on another port of the same host.
"""

import asyncio
import ipaddress
import logging
import mimetypes
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import SecretStr

from otel_trajeval.errors import ConfigError, TrajevalError, describe
from otel_trajeval.receiver.access import Access, Address, Refusal, listen_address
from otel_trajeval.settings import Settings
from otel_trajeval.ui.actions import Actions, LabelConflict
from otel_trajeval.ui.assets import asset, asset_names, content_policy
from otel_trajeval.ui.live_store import LiveStore
from otel_trajeval.ui.scope import DeadLink
from otel_trajeval.util.json import dumps

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 * 1024
_SELF = "'self'"
_HEADERS = {
    "Content-Security-Policy": f"{content_policy(_SELF, _SELF)}; connect-src 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # The browser's cache would be a plain copy on disk of a store that may be encrypted.
    "Cache-Control": "no-store",
}
_TYPES = mimetypes.MimeTypes()  # Python's own table, since the system's can call a script plain text.


class PageServer:
    """Serves the page of `settings.store` from a thread of its own, until it is closed.

    Args:
        settings: The store and its key, the TLS files, and the model and policy with which issues are worked on.
        listen: The address, as HOST:PORT. Port 0 takes any free one.
        otlp: Where the receiver takes spans, which an empty page tells its reader.
        flag: The option that gave `listen`, for error messages.

    Attributes:
        url: The address to open, with a token that lasts as long as the server.

    Raises:
        ConfigError: The address cannot be used, or lies beyond loopback without protection.
        InputError: The store cannot be read.

    Example:
        with PageServer(Settings(store=Path("verdicts")), "127.0.0.1:0") as page:
            webbrowser.open(page.url)
    """

    def __init__(self, settings: Settings, listen: str, *, otlp: str | None = None, flag: str = "--listen") -> None:
        address = listen_address(flag, listen)
        if address is None:
            raise ConfigError(f"{flag} none: the page needs an address, as in 127.0.0.1:4320.")
        token = secrets.token_urlsafe(32)
        self._access = _access(settings, address, token)
        self._is_exposed = not address.ip.is_loopback
        host = listen.rpartition(":")[0].lower()
        if address.ip.is_unspecified or not host:
            host = [*settings.ui_hosts, socket.gethostname()][0].lower() if self._is_exposed else str(address.ip)
        self._hosts = {"localhost", host.strip("[]"), *(name.lower() for name in settings.ui_hosts)}
        self._store = LiveStore(settings, otlp)
        self._actions = Actions(self._store, settings)
        listener = _bind(address)
        self.url = f"{'https' if self._access.tls else 'http'}://{host}:{listener.getsockname()[1]}/#token={token}"
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), name="trajeval-page", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop listening, and give the requests that are under way a moment to finish."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
            self._actions.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, listener: socket.socket) -> None:
        self._loop.run_until_complete(self._serve(listener))
        self._loop.close()

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_REQUEST_BYTES)
        app.router.add_get("/", _static)
        app.router.add_get("/static/{name}", _static)
        app.router.add_get("/api/{name}", self._read)
        app.router.add_post("/api/{name:.+}", self._write)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=2, auto_decompress=False)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=self._access.tls).start()
        await self._closing.wait()
        await runner.cleanup()

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Check who is asking, turn each error into a sentence, and add the headers that every answer needs."""
        try:
            self._check_site(request)
            if request.match_info.handler is not _static:
                self._access.check(request.headers.get("Authorization", ""))
            response = await handler(request)
        except Refusal:
            response = _error(401, "The token is missing or wrong. Open the address that trajeval printed.")
            response.headers["WWW-Authenticate"] = "Bearer"
        except web.HTTPRequestEntityTooLarge:
            response = _error(
                413, f"Nothing was saved, as the request is over {MAX_REQUEST_BYTES:,} bytes. Shorten it."
            )
        except web.HTTPException as error:
            response = _error(error.status, error.text or error.reason)
        except LabelConflict as error:
            response = _error(409, str(error), **error.found)
        except TrajevalError as error:
            response = _error(404 if isinstance(error, DeadLink) else 400, str(error))
        except Exception as error:
            logger.warning("the page could not answer a request: %s", describe(error))
            response = _error(500, f"The server failed with {describe(error)}. Try again.")
        response.headers.update(_HEADERS)
        return response

    def _check_site(self, request: web.Request) -> None:
        """Refuse a name that another site could have pointed at this machine, and a request that another site made."""
        host = request.headers.get("Host", "").lower()
        if not self._is_ours(host):
            raise web.HTTPForbidden(text="The page is not served under this name. If it is yours, add it to ui_hosts.")
        if request.headers.get("Origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="The request came from another site, and was refused.")

    def _is_ours(self, host: str) -> bool:
        """Any port will do, since a tunnel or a container may change it."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or ipaddress.ip_address(name).is_loopback or self._is_exposed
        return False

    async def _read(self, request: web.Request) -> web.Response:
        query = {name: value for name, value in request.query.items() if value}
        return _json(await asyncio.to_thread(self._store.answer, request.match_info["name"], query))

    async def _write(self, request: web.Request) -> web.Response:
        if request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="The request must be application/json.")
        answer = await asyncio.to_thread(self._actions.perform, request.match_info["name"], await request.read())
        return web.Response(body=answer, content_type="application/zip") if isinstance(answer, bytes) else _json(answer)


def _access(settings: Settings, address: Address, token: str) -> Access:
    """The receiver's checks, with the page's own tokens: one that may send spans may not read conversations."""
    own = {"tokens": [SecretStr(token)], "token_file": settings.ui_token_file}
    access = Access(settings.model_copy(update=own), [])
    if not (address.ip.is_loopback or access.tls or settings.ui_token_file or settings.insecure):
        raise ConfigError(
            f"{address.flag} {address}: the page's token and people's conversations would cross the network in the "
            "clear. Add --tls-cert and --tls-key, or a token file for the page (ui_token_file), or accept that with "
            "--insecure."
        )
    return access


def _bind(address: Address) -> socket.socket:
    try:
        return address.bind()
    except ConfigError as error:
        if str(error) != str(address.taken()):
            raise
        raise ConfigError(f"{address.flag} {address}: the port is in use. Choose another, or 0 for any.") from None


async def _static(request: web.Request) -> web.Response:
    """The front end's own files. They hold no data, so they need no token."""
    name = request.match_info.get("name", "index.html")
    if name not in asset_names():
        raise web.HTTPNotFound
    return web.Response(text=asset(name), content_type=_TYPES.guess_type(name)[0])


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(text=dumps(value), status=status, content_type="application/json")


def _error(status: int, message: str, **more: Any) -> web.Response:
    return _json({"error": message, **more}, status)
