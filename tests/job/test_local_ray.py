"""A local Ray's loopback checks. tests/deployment/test_local_safety.py traces a real run."""

import os
import sys

import pytest

from edgeboxes.errors import UsageError
from edgeboxes.job.execution.local_ray import check_audit_event, count_usable_cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the affinity mask")
@pytest.mark.parametrize(("quota", "cores"), [(128, 3), (2, 2), (0.5, 1), (0, 1)])
def test_core_count_respects_quota_and_affinity(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6})
    assert count_usable_cores(quota) == cores


def test_audit_hook_allows_only_loopback_addresses():
    # The hook is called directly, so no connection is made.
    for address in (("127.0.0.1", 80), ("::1", 80, 0, 0), ("localhost", 80), "/tmp/socket"):
        check_audit_event("socket.connect", (None, address))
    with pytest.raises(UsageError, match=r"tried to connect to 192\.0\.2\.1"):
        check_audit_event("socket.connect", (None, ("192.0.2.1", 80)))
    with pytest.raises(UsageError, match=r"tried to connect to host\.invalid"):
        check_audit_event("socket.getaddrinfo", ("host.invalid", 80, 0, 0, 0))
