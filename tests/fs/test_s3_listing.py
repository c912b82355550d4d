"""A listing that is split into key ranges still returns every key once."""

import pickle
import random

import pytest

from edgeboxes.fs import KeyRange, StorageOptions, parse_location, s3_listing
from tests.support.key_server import KeyServer

rng = random.Random(0)
LAYOUTS = {
    "numbers": [f"train2017/{number:012}.jpg" for number in range(3000)],
    "hashes": [f"{rng.getrandbits(64):016x}.jpg" for _ in range(3000)],
    "directories": [
        f"n{directory * 37:05}/img_{n}.JPEG" for directory in range(60) for n in range(50)
    ],
    # Short names over few letters, so that many fall exactly on a split point.
    "short": list({"".join(rng.choices("019:az{é/ +", k=rng.randint(1, 5))) for _ in range(5000)}),
}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(s3_listing, "PAGE_SIZE", 20)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parallel_listing_returns_every_key_once(layout):
    names = LAYOUTS[layout]
    with KeyServer(["dat", "data0", *(f"data/{name}" for name in names)], latency=0.02) as server:
        pages = parse_location("s3://bucket/data", StorageOptions(server.endpoint)).list_pages()
        assert sorted(info.name for page in pages for info in page) == sorted(names)
        assert server.max_concurrency >= 3
        assert server.keys_sent < 2 * len(names)


def test_parallel_listing_returns_every_key_once_on_real_server(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(s3_listing, "PAGE_SIZE", 4)
    names = [f"{a}{b}{c}x" for a in "a1é" for b in ("0", "-", "/", "b/") for c in "+ 9Z"]
    for name in names:
        s3_server.put_object(f"{bucket}/data/{name}", b"")
    assert sorted(info.name for info in parse_location(f"{bucket}/data").walk()) == sorted(names)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_list_key_range_returns_every_key_once_across_calls(layout):
    names, listed, pending, max_pending = LAYOUTS[layout], [], [KeyRange()], 0
    with KeyServer([f"data/{name}" for name in names]) as server:
        location = parse_location("s3://bucket/data", StorageOptions(server.endpoint))
        while pending:
            files, remaining = location.list_key_range(pending.pop(), max_keys=100)
            assert len(files) < 100 + s3_listing.LIST_CONCURRENCY * s3_listing.PAGE_SIZE
            listed += [info.name for info in files]
            pending += pickle.loads(pickle.dumps(remaining))
            max_pending = max(max_pending, len(pending))
    assert sorted(listed) == sorted(names) and max_pending > 1
