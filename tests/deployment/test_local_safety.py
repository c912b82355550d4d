"""A local run on local files, traced in a network namespace that has only loopback."""

import ipaddress
import os
import re
import sys

import pytest

from tests.support.jobs import (
    EDGEBOXES,
    Process,
    assert_output_contains,
    put_images,
    require_namespaces,
    require_programs,
    run_process,
    wait_until,
)

pytestmark = pytest.mark.slow

SYSTEM_CALLS = "bind,connect,sendto,sendmsg,sendmmsg"
ONLY_LOOPBACK = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def parse_addresses(trace):
    """Return each traced call that has an internet address, with that address."""
    matches = re.findall(r'(\w+)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    return {(call, ipaddress.ip_address(text.removeprefix("::ffff:"))) for call, text in matches}


@pytest.mark.oldest_ray
def test_local_run_stays_on_loopback_and_leaves_no_files(tmp_path):
    require_programs("strace", "ip")
    require_namespaces()
    source, output, home, trace = (tmp_path / name for name in ("images", "out", "home", "trace"))
    images = put_images(source, 2)
    home.mkdir()
    # The run must need none of the settings that keep the other tests offline.
    unset = [f"-u{name}" for name in os.environ if name.startswith(("RAY_", "AWS_"))]
    with Process(
        *ONLY_LOOPBACK,
        *("env", *unset, f"HOME={home}"),
        # As a detached tracer, strace does not make the command wait for its descendants.
        *("strace", "-D", "-f", "--seccomp-bpf", f"--trace={SYSTEM_CALLS}", f"--output={trace}"),
        *(*EDGEBOXES, "run", source, output),
    ) as run:
        assert run.wait() == 0, run.output
        wait_until(lambda: not run.list_descendant_pids(), 30)
        assert not list(run.scratch.iterdir())
    assert_output_contains(output, images)
    assert not list(home.iterdir())

    calls = parse_addresses(trace.read_text())
    assert {call for call, _ in calls} >= {"bind", "connect"}
    assert [(call, str(address)) for call, address in calls if not address.is_loopback] == []


def test_onnx_runtime_sends_no_telemetry(tmp_path):
    """Its first request would come seconds after the import, later than a short run ends."""
    require_programs("strace", "ip")
    require_namespaces()
    program = "import time, edgeboxes.edges.network; time.sleep(20)"
    strace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        f"--trace={SYSTEM_CALLS}",
        f"--output={tmp_path}/trace",
    )
    python = ("env", "-uORT_DISABLE_TELEMETRY", sys.executable, "-c", program)
    run_process(*ONLY_LOOPBACK, *strace, *python)
    assert parse_addresses((tmp_path / "trace").read_text()) == set()


# Possible changes in a later Ray, as patches to this one, by the expected message.
RAY_PATCHES = {
    "has changed internally": "del Node.start_api_server",
    "ignores the setting": "ray_constants.ENABLE_RAY_CLUSTER = True",
    "starts an unknown program": """
Node.start_ray_processes = lambda _: Popen([sys.executable, ray.__file__])
""",
    "listens on 0.0.0.0": """
start = Node.start_ray_processes
server = "import socket, time; s = socket.create_server(('', 0)); print(flush=True); time.sleep(99)"
def start_with_a_server(node):
    Popen([sys.executable, "-c", server], stdout=-1).stdout.readline()
    start(node)
Node.start_ray_processes = start_with_a_server
""",
    "is newer than": "local_ray.NEWEST_TRACED_VERSION = (2, 0)",
}
PATCH_RAY = """
import sys
if "edgeboxes.job.execution.rpc import serve" in " ".join(sys.orig_argv):
    import os
    from subprocess import Popen
    from edgeboxes.job.execution import local_ray
    os.environ.update(local_ray._RAY_ENVIRONMENT)
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node
    exec({!r})
"""


@pytest.mark.parametrize("expected", RAY_PATCHES)
def test_local_run_detects_changed_ray_internals(expected, tmp_path):
    require_programs("ip")
    require_namespaces()
    put_images(tmp_path / "images", 1)
    (tmp_path / "sitecustomize.py").write_text(PATCH_RAY.format(RAY_PATCHES[expected]))
    run = (*ONLY_LOOPBACK, *EDGEBOXES, "run", tmp_path / "images", tmp_path / "out")
    status = 0 if expected == "is newer than" else 2
    output = run_process(*run, env={"PYTHONPATH": str(tmp_path)}, status=status)
    assert expected in output and "Traceback" not in output
