"""An S3 server on loopback, for benchmarks and tests: MinIO if it is on PATH, else moto."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import s3fs

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret-7f3a9c", "matrices"


@dataclass(frozen=True)
class S3Server:
    port: int
    is_minio: bool
    certificate: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        options = {"endpoint_url": f"http://127.0.0.1:{self.port}", "key": KEY, "secret": SECRET}
        tls = {
            "endpoint_url": f"https://127.0.0.1:{self.port}",
            "client_kwargs": {"verify": self.certificate},
        }
        return options | tls if self.certificate else options

    def filesystem(self) -> s3fs.S3FileSystem:
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def counters(self) -> dict[str, float]:
        """MinIO's own counts."""
        names = {
            "minio_api_requests_total": "store_requests",
            "minio_api_requests_traffic_sent_bytes": "store_bytes_read",
            "minio_api_requests_traffic_received_bytes": "store_bytes_written",
        }
        totals = dict.fromkeys(names.values(), 0.0)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}/minio/metrics/v3/api/requests") as page:
            for line in page.read().decode().splitlines():
                if name := names.get(line.split("{")[0]):
                    totals[name] += float(line.split()[-1])
        return totals


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def s3_server(folder: str, tls: str | None = None) -> Iterator[S3Server]:
    """`tls` is a folder with `public.crt` and `private.key`."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    server = S3Server(free_port(), shutil.which("minio") is not None, tls and f"{tls}/public.crt")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)]
    command += ["-c", f"{tls}/public.crt", "-k", f"{tls}/private.key"] if tls else []
    if server.is_minio:
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{server.port}", folder]
        command += ["--certs-dir", tls] if tls else []
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_PROMETHEUS_AUTH_TYPE": "public",
    }
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | settings, stdout=quiet, stderr=quiet) as process:
        try:
            _make_bucket(server, process)
            yield server
        finally:
            process.kill()


def _make_bucket(server: S3Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", server.port)).close()
            if not (fs := server.filesystem()).exists(BUCKET):
                fs.mkdir(BUCKET)
            return
        time.sleep(0.1)
    raise RuntimeError("the S3 server did not start")
