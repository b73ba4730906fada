"""Runs the application on uvicorn, until a signal stops it."""

import ipaddress
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn

from offramp.runtime.bundle.hub import repository_of
from offramp.runtime.errors import OfframpError
from offramp.runtime.model import load
from offramp.serve.app import create_app
from offramp.serve.connection import Connection
from offramp.serve.service import Limits, Service
from offramp.serve.several import Several

BACKLOG = 4096  # connections
NAMES = {"localhost": "127.0.0.1"}  # no resolver is asked, so the address checked is the one bound
log = logging.getLogger("offramp")


class Seldom(logging.Filter):
    """Passes each kind of uvicorn's warnings once a minute, since any client can cause them."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        place, now = (record.pathname, record.lineno), time.monotonic()
        if record.levelno <= logging.WARNING and now < self._last.get(place, -math.inf) + 60:
            return False
        self._last[place] = now
        return True


def serve(
    bundles: Sequence[str],
    host: str,
    port: int,
    limits: Limits,
    api_key: str | None,
    no_auth: bool = False,
    **options: Any,
) -> None:
    _check_access(host, api_key, no_auth)
    names = list(map(name_of, bundles))
    if twice := [name for name in names if names.count(name) > 1]:
        raise OfframpError(f"two bundles are named {twice[0]!r}; rename a folder, or link to it")
    with ExitStack() as stack:
        services, audit = list[Service](), options.get("audit")
        for bundle, name in zip(bundles, names, strict=True):
            if audit and audit.state and len(bundles) > 1:
                options["audit"] = replace(audit, state=f"{audit.state}.{name}")
            (model := stack.enter_context(load(bundle, **options))).warm_up()
            services.append(Service(model, name, limits))
        if limits.max_new_tokens is not None and not any(each.generates for each in services):
            raise OfframpError("--max-new-tokens is for bundles that generate text")
        config = uvicorn.Config(
            Several(services, api_key) if services[1:] else create_app(services[0], api_key),
            http=cast(Any, partial(Connection, timeout=limits.timeout)),
            log_level="warning",
            access_log=False,
            backlog=BACKLOG,
            ws="none",
            timeout_graceful_shutdown=seconds_to_stop(limits),
        )
        server = uvicorn.Server(config)
        logging.getLogger("uvicorn.error").addFilter(Seldom())
        # uvicorn handles these while it runs, and raises them again when it has stopped.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        if hasattr(signal, "SIGHUP"):
            reload = partial(_reload, services, bundles)
            signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=reload).start())
        _allow_many_connections()
        with _listen(NAMES.get(host.lower(), host), port) as listener:
            address, port = listener.getsockname()[:2]
            shown = f"[{address}]" if ":" in address else address
            docs = "/models/NAME/docs" if services[1:] else "/docs"
            log.info("Serving %s at http://%s:%s (see %s)", ", ".join(names), shown, port, docs)
            server.run([listener])


def seconds_to_stop(limits: Limits) -> int:
    """A request ends within two timeouts, unless its client stops reading."""
    return math.ceil(2 * limits.timeout) + 5


def name_of(bundle: str) -> str:
    """The folder's name as it was given, since a link to it may be pointed elsewhere."""
    path = Path(found[0] if (found := repository_of(bundle)) else bundle)
    return path.resolve().name if path.name in ("", "..") else path.name


def _check_access(host: str, api_key: str | None, no_auth: bool) -> None:
    if api_key is not None and no_auth:
        raise OfframpError("--no-auth conflicts with the key in --api-key or OFFRAMP_API_KEY")
    if api_key == "":
        raise OfframpError("the API key is empty")
    if api_key is None and not no_auth and not _is_loopback(host):
        raise OfframpError(
            f"--host {host!r} is not a loopback address, so it needs a key: set OFFRAMP_API_KEY or "
            "--api-key, or pass --no-auth to let whoever reaches the port use the model"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(NAMES.get(host.lower(), host)).is_loopback
    except ValueError:  # a name may lead anywhere, and "" stands for every address
        return False


def _allow_many_connections() -> None:
    """Each waiting request holds one, and the usual 1,024 files are fewer than a full queue."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit; macOS caps it
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise OfframpError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _reload(services: Sequence[Service], bundles: Sequence[str]) -> None:
    """One at a time, so that only one is in memory twice."""
    for service, bundle in zip(services, bundles, strict=True):
        try:
            service.model.swap(bundle)
        except (OfframpError, OSError, MemoryError) as error:
            service.metrics.swaps.labels("failed").inc()
            log.error("Still serving the earlier bundle: %s", error)
        else:
            service.metrics.swaps.labels("done").inc()
            log.info("Reloaded %s", bundle)
