"""A real S3 server on loopback: moto's, or MinIO."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tests.support.offline import find_free_port

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-do-not-leak"
START_TIMEOUT = 120


class S3Server:
    """`kind` is `moto` or `minio`, and by default the value of EDGEBOXES_TEST_S3, or `moto`."""

    def __init__(self, kind: str | None = None) -> None:
        self.kind = kind or os.environ.get("EDGEBOXES_TEST_S3", "moto")
        self.port = find_free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="edgeboxes-s3-"))
        commands = {
            "moto": [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)],
            "minio": [
                *("minio", "server", "--quiet", str(self._directory / "data")),
                *("--address", f"127.0.0.1:{self.port}"),
            ],
        }
        settings = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        log = self._directory / "log"
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                commands[self.kind], env=os.environ | settings, stdout=file, stderr=file
            )
        deadline = time.monotonic() + START_TIMEOUT
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = log.read_text()
                self.__exit__()
                raise RuntimeError(f"{self.kind} did not start: {output}")
            time.sleep(0.1)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _is_ready(self) -> bool:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            self.client.list_buckets()
        except (BotoCoreError, ClientError):
            return False
        return True

    @cached_property
    def client(self) -> Any:
        """A boto3 client with every permission."""
        import boto3
        from botocore.config import Config

        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        config = Config(retries={"total_max_attempts": 1})
        return session.client("s3", endpoint_url=self.endpoint, config=config)

    def get_environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def create_bucket(self) -> str:
        """The `s3://` address of a new, empty bucket."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def put_object(self, uri: str, data: bytes, **options: str) -> None:
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=data, **options)

    def upload_directory(self, directory: Path, uri: str) -> None:
        for path in directory.rglob("*"):
            if path.is_file():
                self.put_object(
                    f"{uri}/{path.relative_to(directory).as_posix()}", path.read_bytes()
                )


def sign_headers(method: str, path: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
    """`headers` with a new signature, for a request that a proxy has changed."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest(method, f"http://{headers['Host']}{path}", headers, body)
    S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)
