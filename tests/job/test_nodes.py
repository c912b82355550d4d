"""Runs on a cluster whose head has no cores, and whose worker nodes join and fail."""

import json
import os
import re
import shutil
import signal
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from edgeboxes.edges.models import get_model_path
from edgeboxes.fs import parse_location
from edgeboxes.job.execution.retry_policy import MAX_NODE_LOSSES
from tests.support.clusters import TOKEN, Cluster
from tests.support.jobs import (
    POISON,
    DecodeBarrier,
    assert_output_contains,
    put_images,
    run_cli,
    start_cli,
    wait_until,
)
from tests.support.offline import find_free_port

pytestmark = pytest.mark.slow

# Detect a killed node in seconds rather than in half a minute.
FAST_HEALTH_CHECKS = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}


def test_repeated_node_loss_fails_no_image(bucket, tmp_path):
    source, output = f"{bucket}/images", f"{bucket}/out"
    images = put_images(source, 4)
    barrier = DecodeBarrier(tmp_path / "barrier")
    (parse_location(source) / "0001.jpg").write(images["0001.jpg"] + barrier.suffix)
    model = shutil.copy(get_model_path("net"), tmp_path / "own.onnx")

    with Cluster() as cluster:
        cluster.start_head("--include-dashboard=false", env=FAST_HEALTH_CHECKS)
        options = ("--address", cluster.address, "--shard-size=2", "--edges", model)
        run = cluster.enter_context(start_cli("run", source, output, *options, env=TOKEN))
        for loss_index in range(2):
            node = cluster.add_node(cores=1, env=POISON)
            worker = barrier.wait_for_worker(run)
            model.unlink(missing_ok=True)  # Later nodes can only get it from the driver.
            if loss_index % 2:  # On a node that shuts down, the worker may die first.
                os.kill(worker, signal.SIGKILL)
                barrier.wait_for_worker(run)
            node.kill_all()
        barrier.open()
        cluster.add_node(cores=1)
        assert run.wait() == 0, run.output
        assert "2 lost nodes" in run.output and run.output.count("Lost node") == 2
    assert_output_contains(output, images)


def test_task_that_kills_every_node_is_isolated_and_then_fails(locations, tmp_path):
    source, output = locations
    images = put_images(source, 3)
    barrier = DecodeBarrier(tmp_path / "barrier")
    (source / "0001.jpg").write_bytes(images["0001.jpg"] + barrier.suffix)
    with Cluster() as cluster:
        cluster.start_head("--include-dashboard=false", env=FAST_HEALTH_CHECKS)
        options = ("--address", cluster.address, "--shard-size=1")
        run = cluster.enter_context(start_cli("run", *locations, *options, env=TOKEN))
        for _ in range(MAX_NODE_LOSSES):
            node = cluster.add_node(cores=1, env=POISON)
            barrier.wait_for_worker(run)
            node.kill_all()
        cluster.add_node(cores=1)
        assert run.wait() == 1, run.output
        assert "with its images isolated" in run.output
        assert "8 nodes were lost while they ran the shard of '0001.jpg'" in run.output
    (source / "0001.jpg").write_bytes(images["0001.jpg"])
    assert "Computed 1 image " in run_cli("run", *locations)
    assert_output_contains(output, images)


@pytest.mark.parametrize("has_usable_node", [True, False])
def test_node_is_excluded_when_runtime_environment_fails(locations, tmp_path, has_usable_node):
    images = put_images(locations[0], 4)
    # It fails as pip would, but sooner: only a node that starts in `tmp_path` finds the file.
    archive = Path(shutil.make_archive(tmp_path / "code", "zip", tmp_path, "images"))
    submitted = {"runtime_env": {"working_dir": f"file:///proc/self/cwd/{archive.name}"}}
    job_env = TOKEN | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(submitted)}
    with Cluster() as cluster:
        cluster.start_head("--include-dashboard=false")
        cluster.add_node(cores=1)
        options = ("--address", cluster.address, "--shard-size=1")
        run = cluster.enter_context(start_cli("run", *locations, *options, env=job_env))
        run.wait_until(lambda: "Excluding node" in run.output)
        if not has_usable_node:
            assert run.wait() == 1 and "no node is usable" in run.output
            assert "code.zip" in run.output.splitlines()[-1]
            return
        cluster.add_node(cores=1, cwd=tmp_path)
        assert run.wait() == 0 and "1 unusable node" in run.output, run.output
    assert_output_contains(locations[1], images)


@pytest.fixture(scope="module")
def autoscaling_cluster(tmp_path_factory):
    """A cluster with Ray's autoscaler, which starts its one node on this machine."""
    with Cluster() as cluster:
        directory = tmp_path_factory.mktemp("autoscaler")
        cluster.start_autoscaling_head(directory, version=2, node_count=1, cores=1)
        yield cluster


@pytest.mark.parametrize("version", [1, 2])
def test_demand_reaches_cluster_maximum_in_one_round_and_is_released(locations, tmp_path, version):
    # 200 tasks exceed the cluster's 160 cores. Autoscaler v2 ignores such a `request_resources`.
    locations[0].mkdir()
    for index in range(200):
        (locations[0] / f"{index}.jpg").write_bytes(b"never decoded")
    with Cluster() as cluster:
        cluster.start_autoscaling_head(tmp_path, version, node_count=20, cores=8, nodes_boot=False)
        options = ("--address", cluster.address, "--shard-size=1")
        run = cluster.enter_context(start_cli("run", *locations, *options, env=TOKEN))
        wait_until(lambda: len(list((tmp_path / "launched").iterdir())) == 20, timeout=120)
        wait_until(lambda: cluster.get_requested_core_count() == 200, timeout=60)
        run.popen.terminate()
        assert run.wait() == 130, run.output
        wait_until(lambda: cluster.get_requested_core_count() == 0, timeout=60)


def test_run_publishes_image_counts_as_ray_metrics(locations):
    put_images(locations[0], 3)
    (locations[0] / "empty.jpg").touch()
    port = find_free_port()

    def read_counters():
        headers = {"Authorization": f"Bearer {TOKEN['RAY_AUTH_TOKEN']}"}
        with urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=headers)) as response:
            text = response.read().decode()
        pattern = r"^ray_edgeboxes_images_(\w+)_total\{.*\} (\S+)"
        return {name: float(value) for name, value in re.findall(pattern, text, re.MULTILINE)}

    with Cluster() as cluster:
        cluster.start_head("--include-dashboard=false", f"--metrics-export-port={port}")
        cluster.add_node(cores=1)
        run_cli("run", *locations, "--address", cluster.address, env=TOKEN, status=3)
        wait_until(lambda: read_counters() == {"done": 4, "failed": 1}, timeout=60)


def test_run_completes_when_autoscaler_starts_from_zero_nodes(autoscaling_cluster, locations):
    images = put_images(locations[0], 2)
    run_cli("run", *locations, "--address", autoscaling_cluster.address, env=TOKEN)
    assert_output_contains(locations[1], images)


def test_run_rejects_path_that_node_cannot_see(autoscaling_cluster, tmp_path):
    put_images(tmp_path / "images", 1)
    unshared = Path("/proc/self/cwd/images")  # It resolves differently in each process.
    options = ("--address", autoscaling_cluster.address)
    said = run_cli("run", unshared, tmp_path / "out", *options, env=TOKEN, cwd=tmp_path, status=2)
    assert f"cannot see {unshared}" in said.splitlines()[-1]
    assert not (tmp_path / "out" / "shards").exists()


def test_run_reports_missing_token(autoscaling_cluster, locations):
    put_images(locations[0], 1)
    said = run_cli("run", *locations, "--address", autoscaling_cluster.address, status=2)
    assert "token" in said.splitlines()[-1] and "Traceback" not in said


def test_local_run_neither_joins_nor_stops_another_cluster(autoscaling_cluster, locations):
    images = put_images(locations[0], 1)
    pids_before = set(autoscaling_cluster.head.list_descendant_pids())
    # In this directory `ray.init` would find the other cluster, and lack its token.
    run_cli("run", *locations, env={"RAY_TMPDIR": str(autoscaling_cluster.head.scratch)})
    assert_output_contains(locations[1], images)
    assert autoscaling_cluster.head.popen.poll() is None
    assert (
        len(pids_before & set(autoscaling_cluster.head.list_descendant_pids())) >= 3
    )  # The script, the GCS and a raylet.
