"""Complete runs on S3 services that differ from Amazon's, and on URLs that contain secrets."""

import pyarrow.parquet as pq
import pytest

from tests.support.images import make_jpeg
from tests.support.jobs import assert_output_contains, put_images


@pytest.mark.parametrize("store", ["ceph", "b2", "requester-pays"])
def test_run_and_update_succeed_on_s3_variant(cli, bucket, proxy, store):
    source, output = f"{bucket}/images", f"{bucket}/out"
    payer_options = ["--source-requester-pays", "--output-requester-pays"] * (
        store == "requester-pays"
    )
    images = {}
    for start in (0, 1):
        images |= put_images(source, 1, start)
        proxy.emulate_store(store)
        cli("run", source, output, *payer_options)
        proxy.emulate_store("amazon")
    assert_output_contains(output, images)


def test_url_secrets_reach_no_output_message_or_page(cli, web, tmp_path):
    web.files = {"/a%20b.jpg": make_jpeg(0), "/c.jpg": make_jpeg(1)}
    urls = ["{}/a b.jpg?x=o'neil&sig=hush", "hush@{}/c.jpg", "me:x/hush@{}/gone.jpg", "{}/d?hush"]
    web.files["/list"] = "\n".join("http://" + url.format(web.host) for url in urls).encode()
    results = tmp_path / "results"
    messages = cli("run", f"http://{web.host}/list?hush", results / "out", status=3)
    messages += cli("status", results / "out", status=(0, 3))
    messages += cli("show", results / "out", results / "page.html")
    assert "gone.jpg" in messages and "hush" not in messages
    for path in filter(lambda path: path.is_file(), results.rglob("*")):
        content = path.read_bytes()
        if content.startswith(b"PAR1"):
            content += repr(pq.read_table(path).to_pylist()).encode()
        assert b"hush" not in content, path
