"""Exporting 100,000 and 1,000,000 images as pseudo-labels. Needs 10 GB of temporary space."""

import tempfile
from pathlib import Path

from jobs.benchmarks.figures import report_figure
from jobs.benchmarks.reading import measure_export, write_repeated_proposals

IMAGE_COUNTS, BOX_COUNT = (100_000, 1_000_000), 30
FORMATS = ("coco-dataset", "yolo")
MAX_SECONDS, MAX_MEMORY_RATIO = 120, 2


def run(data: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        outputs = {count: Path(directory, str(count)) for count in IMAGE_COUNTS}
        for image_count, output in outputs.items():
            write_repeated_proposals(data, output, image_count, BOX_COUNT)
        for format in FORMATS:
            (_, small_peak), (seconds, large_peak) = (
                measure_temporary_export(output, format) for output in outputs.values()
            )
            name = f"{format}: {IMAGE_COUNTS[1]:,} images of {BOX_COUNT} boxes, CPU time"
            report_figure(name, f"{seconds:.0f} s", f"< {MAX_SECONDS} s", seconds < MAX_SECONDS)
            name = f"{format}: peak memory, {small_peak:.0f} MB to {large_peak:.0f} MB at 10× rows"
            ratio = large_peak / small_peak
            report_figure(name, f"{ratio:.2f}×", f"< {MAX_MEMORY_RATIO}×", ratio < MAX_MEMORY_RATIO)


def measure_temporary_export(output: Path, format: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        return measure_export(output, Path(directory, "labels"), format)
