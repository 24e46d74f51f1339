"""A real S3 server on loopback (SeaweedFS), behind a relay that logs, paces and injects faults.

with serve_s3(latency=0.04) as s3:
    location = s3.upload_directory(directory, "model")
    subprocess.run(command, env=os.environ | s3.env)
"""

import json
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import boto3
import botocore.config
import botocore.exceptions

from testbed.faults import Rule
from testbed.messages import Request, RequestLog, Response, Stream
from testbed.server import HOST, Network, Server

EXECUTABLE = shutil.which("weed")
BUCKET, ACCESS_KEY, SECRET_KEY = "models", "loopbackAccessKey", "loopbackSecretKey"
STARTUP_TIMEOUT = 120


@dataclass(kw_only=True)
class LoopbackS3(Network):
    port: int  # of SeaweedFS
    directory: Path
    fault: Rule | None = None

    def __post_init__(self) -> None:
        self.log, self._lock = RequestLog(), threading.Lock()
        self._seen_signatures: set[str] = set()
        self._expired_signatures: set[str] = set()
        self.relay = Server("s3", self._relay_request, self, None)
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://{HOST}:{self.port}",
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}),
        )

    @property
    def env(self) -> dict[str, str]:
        """Variables that point a client at the relay, and keep the user's credentials out of it."""
        return {
            "AWS_ENDPOINT_URL": self.relay.url,
            "AWS_ENDPOINT_URL_S3": self.relay.url,
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": str(self.directory / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.directory / "aws-credentials"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }

    def upload_directory(self, directory: Path, prefix: str) -> str:
        """Upload every file, and return the s3:// location."""
        for path in filter(Path.is_file, directory.rglob("*")):
            # One request a file, because SeaweedFS drops some concurrent parts of an upload.
            with path.open("rb") as file:
                key = f"{prefix}/{path.relative_to(directory)}"
                self.client.put_object(Bucket=BUCKET, Key=key, Body=file)
        return f"s3://{BUCKET}/{prefix}"

    def expire_signatures(self) -> None:
        """Backdate every URL seen so far when it is next used, so that SeaweedFS rejects it."""
        self._expired_signatures |= self._seen_signatures

    def _relay_request(self, request: Request) -> Response:
        request.file, target = unquote(urlsplit(request.target).path).split("/")[-1], request.target
        signature = target.partition("X-Amz-Signature=")[2]
        with self._lock:
            self.log.append(request)
            self._seen_signatures.add(signature)
            fault = self.fault(request) if self.fault else None
        if signature in self._expired_signatures:
            target = re.sub(r"(X-Amz-Date=|%2F)20\d\d(?=\d{4})", r"\g<1>2020", target)
        # The Host header is passed on unchanged, because the signature covers it.
        connection = HTTPConnection(HOST, self.port)
        connection.request(
            request.method, target, headers=request.headers | {"connection": "close"}
        )
        upstream = connection.getresponse()
        hop_headers = ("connection", "content-length", "transfer-encoding")
        headers = {k: v for k, v in upstream.getheaders() if k.lower() not in hop_headers}
        body = Stream(upstream.read, upstream.length) if upstream.length else upstream.read()
        response = Response(upstream.status, headers, body)
        request.faulted = fault is not None
        return fault(request, response) if fault else response


@contextmanager
def serve_s3(parent_directory: Path | None = None, **settings: Any) -> Iterator[LoopbackS3]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent_directory)))
        ports = {
            f"{service}.port{suffix}": stack.enter_context(_reserve_port())
            for service in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
        command = _build_command(directory, ports)
        log_file = stack.enter_context((directory / "weed.log").open("wb"))
        process = stack.enter_context(
            subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file)
        )
        stack.callback(process.kill)
        s3 = LoopbackS3(port=ports["s3.port"], directory=directory, **settings)
        stack.callback(s3.relay.stop)
        _wait_until_writable(s3, process)
        yield s3


@contextmanager
def _reserve_port() -> Iterator[int]:
    """A port that a server can bind, and that Linux gives to no outgoing connection meanwhile."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        yield reservation.getsockname()[1]


def _build_command(directory: Path, ports: dict[str, int]) -> list[str]:
    """A command that listens on loopback alone and sends no telemetry."""
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), HOST),
        "dir": ".",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 4096,
        "volume.max": 16,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    return [str(EXECUTABLE), "-logtostderr", "server", *flags]


def _wait_until_writable(s3: LoopbackS3, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not s3.client.list_buckets()["Buckets"]:
                s3.client.create_bucket(Bucket=BUCKET)
            s3.client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.2)
    raise RuntimeError((s3.directory / "weed.log").read_text()[-2000:])
