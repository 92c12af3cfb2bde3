"""Loopback ports, and plain HTTP calls."""

import http.client
import json
import random
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_handed_out: set[int] = set()


def free_port() -> int:
    """Below the kernel's range for outgoing connections, and the API servers' range."""
    while True:
        port = random.SystemRandom().randrange(11000, 20000)
        if port in _handed_out:
            continue
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        _handed_out.add(port)
        return port


def free_address() -> str:
    return f"127.0.0.1:{free_port()}"


@dataclass
class Response:
    status: int
    text: str
    headers: Any = field(repr=False)

    @property
    def json(self) -> Any:
        return json.loads(self.text)

    @property
    def code(self) -> str:
        """`Ok`, or the code of podcred's refusal."""
        return "Ok" if self.status == 200 else str(self.json["code"])

    def expect(self, *statuses: int) -> "Response":
        assert self.status in statuses, f"{self.status}: {self.text}"
        return self


def request(
    method: str,
    url: str,
    *,
    body: object = None,
    headers: Mapping[str, str] | None = None,
    ca: Path | None = None,
    source: str | None = None,
    timeout: float = 30,
) -> Response:
    """One call on a new connection. A body that is not bytes goes as JSON.

    `source` is a loopback address to call from, such as 127.0.0.2, to act as another pod.
    """
    parts = urlsplit(url)
    headers = dict(headers or {})
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
        headers.setdefault("Content-Type", "application/json")
    origin = (source, 0) if source else None
    connection: http.client.HTTPConnection
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=ca)
        connection = http.client.HTTPSConnection(
            parts.netloc, timeout=timeout, source_address=origin, context=context
        )
    else:
        connection = http.client.HTTPConnection(parts.netloc, None, timeout, origin)
    try:
        connection.request(method, parts._replace(scheme="", netloc="").geturl(), body, headers)
        answer = connection.getresponse()
        return Response(answer.status, answer.read().decode(errors="replace"), answer.headers)
    finally:
        connection.close()


def status_of(url: str, ca: Path | None = None) -> int | None:
    """None while nothing answers."""
    try:
        return request("GET", url, ca=ca).status
    except (OSError, http.client.HTTPException):
        return None
