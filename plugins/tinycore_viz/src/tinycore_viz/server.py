"""Serves one trace and the page's own files, on loopback. No request ever names a file to open."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tinycore_viz.chrome import to_chrome
from tinycore_viz.graphs import Difference
from tinycore_viz.trace import EVENT, Trace

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_JSON = "application/json"


def _overview(trace: Trace, query: Mapping[str, str]) -> object:
    return {
        "name": os.path.basename(trace.path),
        "command": trace.header.get("command", []),
        "has_rewrites": trace.header.get("rewrites", False),
        "warning": trace.warning(),
        "seconds": trace.seconds,
        "lanes": list(trace.lanes),
        "memory": {device: x._asdict() for device, x in trace.memory.curves().items()},
        **{name: getattr(trace, name) for name in ("sites", "rules", "units", "items")},
    }


def _unit(trace: Trace, query: Mapping[str, str]) -> object:
    detail = trace.detail(trace.units[int(query["unit"])]["id"])
    return {key: value for key, value in detail.items() if key != "nodes"}


def _graph(trace: Trace, query: Mapping[str, str]) -> object:
    detail = trace.detail(int(query["unit"]))
    step = detail["passes"][int(query["pass"])]
    before, after, side = step["before"], step["after"], query.get("side", "after")
    if "match" in query:
        (_, before, after, _), side = step["matches"][int(query["match"])], "both"
    difference = Difference(detail["nodes"], before, before if after is None else after, side)
    if query.get("as") == "text":
        return difference.listing()
    return difference.drawing(int(query["focus"]) if "focus" in query else None)


def _holders(trace: Trace, query: Mapping[str, str]) -> object:
    return trace.memory.holders(query["device"], float(query["at"]))


_QUERIES = {"/overview": _overview, "/unit": _unit, "/graph": _graph, "/holders": _holders}


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # the page asks for all its modules at once

    def __init__(self, trace: Trace, port: int = 0) -> None:
        self.trace = trace
        self.assets = {
            f"/{file.name}": (file.read_bytes(), _TYPES[suffix])
            for file in (resources.files("tinycore_viz") / "assets").iterdir()
            if (suffix := os.path.splitext(file.name)[1]) in _TYPES
        }
        self.assets["/"] = self.assets["/index.html"]
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise OSError(f"cannot listen on port {port}: {error.strerror}") from None
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def answer(self, path: str, query: Mapping[str, str]) -> tuple[bytes, str]:
        if path in _QUERIES:
            return json.dumps(_QUERIES[path](self.trace, query)).encode(), _JSON
        if path == "/events":
            columns = (self.trace.events[name].tobytes() for name in EVENT.names or ())
            return b"".join(columns), "application/octet-stream"
        return (to_chrome(self.trace), _JSON) if path == "/chrome.json" else self.assets[path]


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        # Another site's name can be made to resolve to loopback. Any port will do, for tunnels.
        if self.headers.get("Host", "").partition(":")[0].lower() not in ("127.0.0.1", "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN, "Ask for 127.0.0.1 or localhost")
        try:
            address = urlsplit(self.path)
            body, kind = self.server.answer(address.path, dict(parse_qsl(address.query)))
        except (LookupError, ValueError, TypeError):
            return self.send_error(HTTPStatus.NOT_FOUND, "The trace has no such thing")
        with contextlib.suppress(ConnectionError):
            self.send_response(HTTPStatus.OK)
            for name, value in {**_HEADERS, "Content-Type": kind}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are not worth a line each."""
