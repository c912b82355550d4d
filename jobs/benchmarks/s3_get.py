"""CPU time of one S3 GET, sent directly (`edgeboxes/fs/s3_get.py`) and through botocore."""

import shutil
import statistics
import time
from pathlib import Path
from unittest.mock import patch

from edgeboxes.fs import Location, StorageOptions, parse_location
from edgeboxes.fs.s3_get import DirectGetter
from edgeboxes.utils.prefetch import prefetch_map
from jobs.benchmarks.figures import report_figure
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY, S3Server

ROUND_COUNT, REQUEST_COUNT = 7, 320
# The direct GET must save 5% of the 13 ms of CPU time that the job spends on an image.
MIN_SAVING_MS = 0.65


async def _send_through_s3fs(
    getter: DirectGetter, bucket: str, key: str, headers: dict[str, str]
) -> object:
    return (await getter._file_system._call_s3("get_object", Bucket=bucket, Key=key))["RawResponse"]


def _measure_milliseconds(location: Location) -> float:
    start_time = time.process_time()
    for _ in prefetch_map(lambda _: location.read(), range(REQUEST_COUNT), depth=32, batch_size=16):
        pass
    return 1000 * (time.process_time() - start_time) / REQUEST_COUNT


def run(data: Path) -> None:
    with S3Server("minio" if shutil.which("minio") else "moto") as server:
        options = StorageOptions(server.endpoint, keys=(ACCESS_KEY, SECRET_KEY, None))
        location = parse_location(server.create_bucket(), options) / "image.jpg"
        location.write(bytes(100_000))
        _measure_milliseconds(location)  # Opens the connections.
        direct_times, botocore_times = [], []
        for _ in range(ROUND_COUNT):
            direct_times.append(_measure_milliseconds(location))
            with patch.object(DirectGetter, "send_get", _send_through_s3fs):
                botocore_times.append(_measure_milliseconds(location))
    direct, botocore = statistics.median(direct_times), statistics.median(botocore_times)
    report_figure("CPU for one GET of 100 kB, direct", f"{direct:.2f} ms")
    report_figure("CPU for one GET of 100 kB, through botocore", f"{botocore:.2f} ms")
    saving = botocore - direct
    report_figure("Saving", f"{saving:.2f} ms", f"≥ {MIN_SAVING_MS} ms", saving >= MIN_SAVING_MS)
