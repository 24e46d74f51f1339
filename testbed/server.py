"""One HTTP origin on loopback: sockets, keep-alive, latency and pacing. It decides no response."""

import itertools
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from testbed.messages import Origin, Request, Response, Span, Stream
from testbed.throttle import Link

HOST = "127.0.0.1"


@dataclass(kw_only=True)
class Network:
    """What all origins share. Rates are in bytes a second; None is no cap."""

    latency: float = 0.0
    connection_rate: float | None = None
    link_rate: float | None = None
    link: Link = field(default_factory=Link, init=False)
    connection_ids: Iterator[int] = field(default_factory=itertools.count, init=False)


def create_self_signed_context(certificate: Path) -> ssl.SSLContext:
    """Write a new certificate for loopback, and return a server's context that presents it."""
    key = certificate.with_suffix(".key")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        f" -subj /CN=loopback-hub -addext subjectAltName=IP:{HOST}"
    )
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self,
        origin: Origin,
        build_response: Callable[[Request], Response],
        network: Network,
        tls: ssl.SSLContext | None,
    ) -> None:
        super().__init__((HOST, 0), _Connection)
        self.origin, self.build_response, self.network = origin, build_response, network
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.server_address[1]}"
        self.clients: set[socket.socket] = set()
        if tls:
            # The handshake then happens on first read, in the connection's own thread.
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for client in list(self.clients):
            with suppress(OSError):
                socket.socket.shutdown(client, socket.SHUT_RDWR)


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self.network = self.server.network
        self.id = next(self.network.connection_ids)
        self.rate_limit: float | None = None
        self.handshake = self.network.latency
        self.server.clients.add(self.connection)
        with suppress(OSError):  # clients disconnect, and reject certificates
            super().handle()
        self.server.clients.discard(self.connection)

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(
            self.server.origin, self.command, self.path, headers, self.id, time.monotonic()
        )
        response = self.server.build_response(request)
        time.sleep(self.network.latency + self.handshake)
        self.handshake = 0.0
        self.rate_limit = response.rate or self.rate_limit
        try:
            if response.fraction is not None:
                self.write_response(request, response, response.fraction)
            self.end_response(response)
        finally:
            request.end = request.end or time.monotonic()

    do_HEAD = do_GET

    def write_response(self, request: Request, response: Response, fraction: float) -> None:
        """The log is written just ahead of the socket, so no client is ever ahead of the log."""
        length = 0 if request.method == "HEAD" else int(len(response.body) * fraction)
        complete = response.then != "stall"
        self.send_response_only(response.status)
        for name, value in {"Content-Length": str(len(response.body)), **response.headers}.items():
            if value:
                self.send_header(name, value)
        request.status, request.first_byte = response.status, time.monotonic()
        if complete and not length:
            request.end = request.first_byte
        if response.header_rate:
            self.flush_headers()
            padding = b"X-Padding: " + b"." * 4096 + b"\r\n"
            for offset, size in Link().iter_chunks(len(padding), response.header_rate, None):
                self.connection.sendall(padding[offset : offset + size])
        self.end_headers()

        rate = self.rate_limit or self.network.connection_rate
        for offset, size in self.network.link.iter_chunks(length, rate, self.network.link_rate):
            request.sent = offset + size
            if complete and request.sent == length:
                request.end = time.monotonic()
            done = 0
            try:
                while done < size:
                    done += self.send_chunk(response.body, offset + done, size - done)
            finally:
                request.sent = offset + done

    def send_chunk(self, body: bytes | Span | Stream, offset: int, size: int) -> int:
        if isinstance(body, bytes):
            return self.connection.send(body[offset : offset + size])
        if isinstance(body, Stream):
            if not (data := body.read(size)):
                raise OSError("the upstream server closed the connection")
            self.connection.sendall(data)
            return len(data)
        start = body.start + offset
        with body.path.open("rb", buffering=0) as file:
            if isinstance(self.connection, ssl.SSLSocket):
                sent = self.connection.send(os.pread(file.fileno(), size, start))
            else:
                sent = os.sendfile(self.connection.fileno(), file.fileno(), start, size)
        if not sent:
            raise OSError(f"{body.path} shrank while it was being served")
        return sent

    def end_response(self, response: Response) -> None:
        if response.then == "stall":
            self.connection.recv(1)  # returns when the client disconnects, or the server stops
        if response.then == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        if response.then != "keep-alive":
            self.close_connection = True

    def log_message(self, format: str, *args: object) -> None:
        """The request log replaces stderr."""
