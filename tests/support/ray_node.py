"""A node that joins a head on loopback: `python ray_node.py ADDRESS CORES DIRECTORY`.

`ray start --address` does the same, but only with the setting that makes Ray leave loopback.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cores, directory = sys.argv[1:]
    settings = RayParams(
        gcs_address=address,
        num_cpus=int(cores),
        temp_dir=directory,
        object_store_memory=100_000_000,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    node = Node(settings, head=False)
    print("Joined", flush=True)
    signal.pause()
