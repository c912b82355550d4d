"""The nodes that Ray's real autoscaler launches for a million images, before any has booted."""

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from jobs.benchmarks.figures import report_figure
from tests.support.clusters import TOKEN, Cluster
from tests.support.jobs import start_cli
from tests.support.key_server import KeyServer, _Handler
from tests.support.offline import go_offline

NODE_COUNT, CORES_PER_NODE = 125, 16
_LAUNCH_TIMEOUT = 90  # Seconds from the end of planning. Less than a real node takes to boot.


class _DirectoryHandler(_Handler):
    def do_GET(self) -> None:
        """Report that the prefix is not an object, so that the CLI lists it."""
        if self.path == "/images/photos":
            self.send_error(404)
        else:
            super().do_GET()


def run(data: Path, image_count: int = 1_000_000) -> None:
    keys = [f"photos/{index:09}.jpg" for index in range(image_count)]
    with KeyServer(keys) as server:
        server.RequestHandlerClass = _DirectoryHandler
        for version in (1, 2):
            with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ):
                go_offline(Path(directory))
                core_count = _measure_launched_cores(server, Path(directory), version)
            maximum = NODE_COUNT * CORES_PER_NODE
            label = f"Cores launched in one round, autoscaler v{version}"
            report_figure(label, f"{core_count:,}", f"{maximum:,}", core_count == maximum)


def _measure_launched_cores(server: KeyServer, directory: Path, version: int) -> int:
    def count_launched_nodes() -> int:
        return len(list((directory / "launched").iterdir()))

    with Cluster() as cluster:
        cluster.start_autoscaling_head(
            directory, version, NODE_COUNT, CORES_PER_NODE, nodes_boot=False
        )
        arguments = ("run", "s3://images/photos", directory / "output", "--source-anonymous")
        options = ["--source-endpoint", server.endpoint, "--address", cluster.address]
        job = cluster.enter_context(start_cli(*arguments, *options, env=TOKEN))
        job.wait_until(lambda: "Starting on" in job.output)
        assert f"Starting on {len(server.keys):,} images" in job.output, job.output
        deadline = time.monotonic() + _LAUNCH_TIMEOUT
        while count_launched_nodes() < NODE_COUNT and time.monotonic() < deadline:
            time.sleep(0.5)
        return count_launched_nodes() * CORES_PER_NODE
