"""A relay to a real API server that can hold back what its watches send."""

import json
import select
import socket
import ssl
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from support.cluster import Cluster


class LaggingRelay:
    """Takes plain HTTP on loopback, and passes it on as the administrator."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.watches_flow = threading.Event()
        self.watches_flow.set()
        self.lists_flow = threading.Event()
        self.lists_flow.set()
        self._target = urlsplit(cluster.url)
        self._tls = ssl.create_default_context(cafile=cluster.ca)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._tls.load_cert_chain(cluster.folder / "admin.crt", cluster.folder / "admin.key")
        self._listener = socket.create_server(("127.0.0.1", 0))
        server = {"server": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        config = {
            "clusters": [{"name": "relay", "cluster": server}],
            "contexts": [{"name": "relay", "context": {"cluster": "relay"}}],
            "current-context": "relay",
        }
        self.kubeconfig = folder / "relay.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.watches_flow.set()
        self.lists_flow.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        plain = socket.create_connection((self._target.hostname, self._target.port))
        server = self._tls.wrap_socket(plain, server_hostname=self._target.hostname)
        server.setblocking(False)
        request = b""
        with client, server, suppress(OSError):
            while True:
                readable, _, _ = select.select([client, server], [], [])
                if client in readable:
                    request = client.recv(1 << 16)
                    if not request:
                        return
                    server.sendall(request)
                with suppress(ssl.SSLWantReadError):
                    while answer := server.recv(1 << 16):
                        if b"watch=true" in request:
                            self.watches_flow.wait()
                        elif b"limit=" in request:
                            self.lists_flow.wait()
                        client.sendall(answer)
                    return
