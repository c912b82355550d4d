"""Real Ray clusters on loopback, with token authentication."""

import json
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.support.jobs import PROJECT, Process, run_process
from tests.support.offline import find_free_port

TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token-for-this-test"}
_BOOTING_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_SLOW_BOOT_PROVIDER = "tests.support.slow_boot_provider.SlowBootProvider"
_FAKE_HEAD_NODE_ID = "f" * 51 + "0" * 5  # The id that those providers expect.


class Cluster(ExitStack):
    """Closing it kills its processes. Their only AWS settings are those in their `env`."""

    def __init__(self, python=sys.executable):
        super().__init__()
        self._python, self._port, self._dashboard_port = python, find_free_port(), find_free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.dashboard = f"http://127.0.0.1:{self._dashboard_port}"

    def start_head(self, *options, env=None):
        """Start a head node with no CPUs."""
        self.head = self._start_process(
            *("-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=0"),
            "--object-store-memory=100000000",
            # Fixed ports would clash with another Ray's.
            f"--port={self._port}",
            f"--dashboard-port={self._dashboard_port}",
            f"--dashboard-agent-listen-port={find_free_port()}",
            f"--ray-client-server-port={find_free_port()}",
            *("--min-worker-port=0", "--max-worker-port=0", *options),
            env=env,
        )
        self.head.wait_until(lambda: "--block" in self.head.output)

    def start_autoscaling_head(self, directory, version, node_count, cores, *, nodes_boot=True):
        """Start a head with Ray's autoscaler, which may add `node_count` nodes on this machine.

        Unless `nodes_boot`, each launch only creates a file in `directory / "launched"`.
        """
        (directory / "launched").mkdir()
        provider = {
            "type": "external",
            "module": _BOOTING_PROVIDER if nodes_boot else _SLOW_BOOT_PROVIDER,
            "gcs_address": self.address,
            "launch_directory": str(directory / "launched"),
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        }
        resources = {"CPU": cores, "object_store_memory": 100_000_000}
        shipped_config = yaml.safe_load((PROJECT / "infra" / "aws-cluster.yaml").read_text())
        config = {
            "cluster_name": "test",
            "provider": provider,
            "max_workers": node_count,
            "upscaling_speed": shipped_config["upscaling_speed"],
            "idle_timeout_minutes": 10,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": resources, "node_config": {}, "max_workers": node_count},
            },
            **{name: {} for name in ("auth", "file_mounts")},
            **{name: [] for name in ("cluster_synced_files", "initialization_commands")},
            **{f"{role}setup_commands": [] for role in ("", "head_", "worker_")},
            **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
        }
        (directory / "cluster.json").write_text(json.dumps(config))
        env = {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": str(int(version == 2)),
            "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD_NODE_ID,
        }
        if not nodes_boot:
            env["PYTHONPATH"] = str(PROJECT)
        config_option = f"--autoscaling-config={directory / 'cluster.json'}"
        self.start_head("--include-dashboard=false", config_option, env=env)

    def get_requested_core_count(self):
        """Return the `request_resources` count that `ray status` reports."""
        status_command = ("-m", "ray.scripts.scripts", "status", f"--address={self.address}")
        output = run_process(self._python, *status_command, env=TOKEN)
        assert "Autoscaler status" in output, output
        return sum(map(int, re.findall(r"(\d+) from request_resources", output)))

    def add_node(self, cores, env=None, cwd="/"):
        """Nodes share a temporary directory with each other, but not with the head."""
        script, directory = Path(__file__).with_name("ray_node.py"), self.head.scratch / "nodes"
        node = self._start_process("-P", script, self.address, cores, directory, env=env, cwd=cwd)
        node.wait_until(lambda: "Joined" in node.output)
        return node

    def _start_process(self, *arguments, env, cwd="/"):
        variables = TOKEN | (env or {})
        aws = [name for name in os.environ if name.startswith("AWS_") and "EC2" not in name]
        unset = [f"-u{name}" for name in aws if name not in variables]
        # From the project's root, Python would import the package.
        process = Process("env", *unset, self._python, *arguments, env=variables, cwd=cwd)
        return self.enter_context(process)
