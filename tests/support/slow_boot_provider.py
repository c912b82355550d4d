"""A node provider for Ray's autoscaler whose nodes never finish booting.

The number of launched nodes then shows how far one round of demand scales a cluster.
"""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import STATUS_UNINITIALIZED, TAG_RAY_NODE_STATUS


class SlowBootProvider(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        with self.lock:
            node_id = self._next_hex_node_id()
            self._nodes[node_id] = {"tags": tags | {TAG_RAY_NODE_STATUS: STATUS_UNINITIALIZED}}
            (Path(self.provider_config["launch_directory"]) / node_id).touch()

    def _terminate_node(self, node):
        pass
