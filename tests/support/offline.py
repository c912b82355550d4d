"""An environment in which Ray and S3 clients stay on loopback and see no real credentials."""

import os
import socket
from pathlib import Path


def go_offline(home: Path) -> None:
    """Change this process's environment, with `home` as a scratch HOME."""
    # Keep the cache directory, or every test run would compile the kernels again.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]
    # Without this file a Ray head queries the cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Selects 127.0.0.1 on Linux too.
        AWS_EC2_METADATA_DISABLED="true",
        # A test that forgets its server must not reach Amazon's.
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{find_free_port()}",
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        no_proxy=",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("no_proxy")])),
    )


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
