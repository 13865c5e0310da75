"""A real S3 server process on loopback, with dummy credentials."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from unittest import mock

BUCKET = "s3://bucket"


@contextlib.contextmanager
def s3_server():
    """Yield the server's process. Meanwhile this process and its children are pointed at it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))}
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": address,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        mock.patch.dict(os.environ, kept | settings, clear=True),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while True:
                assert server.poll() is None, "the S3 server did not start"
                with contextlib.suppress(OSError):
                    direct.open(urllib.request.Request(f"{address}/bucket", method="PUT")).close()
                    break
                time.sleep(0.2)
            yield server
        finally:
            server.kill()
