"""An HTTP proxy on loopback that counts what passes, and can inject faults."""

import http.client
import socket
import struct
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from daskblas.storage import remote


def _flipped(data):
    return data and data[:-1] + bytes([data[-1] ^ 1])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self):
        proxy = self.server
        with proxy.lock:
            proxy.log.append((self.command, self.path))
            proxy.conditional += "If-None-Match" in self.headers
            proxy.paid += self.headers.get("x-amz-request-payer") == "requester"
            fault = proxy.fault(self.command, self.path)
        if fault == "stall":
            return self._hang_up(after=proxy.closing)
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if fault == "reset" or len(body) < length:
            return self._hang_up()
        if isinstance(fault, threading.Event):
            proxy.held.append(self.path)
            while not (fault.wait(0.05) or proxy.closing.is_set()):
                pass
        status, headers, content = fault, [], b""
        if fault == "flip":
            body = _flipped(body)
        if not isinstance(fault, int):
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.target)
            sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, sent)
            reply = upstream.getresponse()
            status, headers, content = reply.status, reply.getheaders(), reply.read()
            upstream.close()
        if fault == "flip" and self.command == "GET":
            content = _flipped(content)
        with proxy.lock:
            proxy.bytes_in += len(body)
            room = proxy.cut_every and proxy.cut_every - proxy.bytes_out % proxy.cut_every
            length = len(content) // 2 if fault in ("truncate", "stall in the body") else len(content)
            if cut := room and room < length:
                length, proxy.cuts = room, proxy.cuts + 1
            proxy.bytes_out += length
        if fault == "stall in the body" and not content:
            return self._hang_up(after=proxy.closing)
        self.send_response_only(status)
        dropped = {"transfer-encoding", "connection"} | (
            set() if self.command == "HEAD" else {"content-length"}
        )
        for name, value in headers:
            if name.lower() not in dropped:
                self.send_header(name, value)
        if self.command != "HEAD" or not headers:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.close_connection = fault == "truncate" or bool(cut)
        self.wfile.write(content[:length])
        if cut:
            time.sleep(0.02)  # a client that learns of the end first drops what it has not looked at
        if fault == "stall in the body":
            self._hang_up(after=proxy.closing)

    def _hang_up(self, after=None):
        if after is not None:
            after.wait()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _forward

    def log_message(self, *args):
        pass


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, an HTTP status to answer with, an event until which to hold the
    request, "reset", "truncate", "flip" (a bit of the body), "stall" or "stall in the body".
    `cut_every` is a number of bytes read.
    """

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.lock = s3.port, threading.Lock()
        self.options = s3.options | {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        self.fault = lambda method, path: None
        self.cut_every, self.closing = None, threading.Event()
        self.reset()

    def reset(self):
        self.log, self.bytes_in, self.bytes_out = [], 0, 0
        self.held, self.cuts, self.conditional, self.paid = [], 0, 0, 0

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients that give up are part of the tests
            super().handle_error(request, address)


@contextmanager
def proxy_to(s3):
    with Proxy(s3) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()


def _set_delays(delays):
    remote.RETRY_SECONDS = delays


@contextmanager
def retrying_at_once(client=None):
    """As many attempts as ever, without the eight seconds between them, here and on the client's workers."""
    usual = remote.RETRY_SECONDS

    def everywhere(delays):
        _set_delays(delays)
        if client is not None:
            client.run(_set_delays, delays)

    everywhere((0,) * len(usual))
    try:
        yield
    finally:
        everywhere(usual)
