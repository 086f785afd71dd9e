"""An HTTP proxy on loopback that counts what passes, and can inject faults."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            proxy.log.append((self.command, self.path))
            fault = proxy.fault(self.command, self.path)
        status, headers, content = fault, [], b""
        if not isinstance(fault, int):
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.target)
            sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, sent)
            reply = upstream.getresponse()
            status, headers, content = reply.status, reply.getheaders(), reply.read()
            upstream.close()
        with proxy.lock:
            proxy.bytes_in += len(body)
            proxy.bytes_out += len(content)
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
        self.close_connection = fault == "truncate"
        self.wfile.write(content[: len(content) // 2] if fault == "truncate" else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _forward

    def log_message(self, *args):
        pass


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, an HTTP status to answer with, or "truncate"."""

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.lock = s3.port, threading.Lock()
        self.options = s3.options | {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        self.fault = lambda method, path: None
        self.reset()

    def reset(self):
        self.log, self.bytes_in, self.bytes_out = [], 0, 0


@contextmanager
def proxy_to(s3):
    with Proxy(s3) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
