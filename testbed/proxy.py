"""A CONNECT proxy that connects only to loopback."""

import select
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from testbed.server import HOST


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    relayed = 0


@contextmanager
def serve_proxy(certificate: Path | None = None) -> Iterator[Proxy]:
    """With the loopback Hub's `certificate`, the proxy speaks TLS itself."""
    with Proxy((HOST, 0), _Tunnel) as proxy:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Tunnel(BaseHTTPRequestHandler):
    server: Proxy

    def do_CONNECT(self) -> None:
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection((HOST, port)) as upstream, suppress(OSError):
            self.send_response_only(200)
            self.end_headers()
            peers = {self.connection: upstream, upstream: self.connection}
            while True:
                for end in select.select(list(peers), [], [])[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    self.server.relayed += len(data)
                    peers[end].sendall(data)
