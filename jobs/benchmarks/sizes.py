"""Large images, worst-case patterns and long lists."""

import io
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import edgeboxes
from edgeboxes.image.decode import MAX_PIXELS
from jobs.benchmarks.figures import read_peak_bytes, report_figure
from jobs.benchmarks.race import Labelled, compare_methods, make_method, read_voc_check

Pixels = NDArray[np.uint8]


def run(data: Path) -> None:
    images = read_voc_check(data)
    lists = compare_methods(
        {str(count): make_method(max_boxes=count) for count in (1000, 5000)}, images
    )
    ratio = lists["5000"].milliseconds / lists["1000"].milliseconds
    report_figure("5,000 boxes, against 1,000", f"{ratio:.2f}×", "≤ 3×", ratio <= 3)
    for count in (2000, 5000):
        full = [len(make_method(max_boxes=count)(path)) == count for path, _ in images]
        report_figure(f"Images that get all of {count:,} boxes", f"{np.mean(full):.1%}")

    enlarged = [_enlarge_image(path, annotated) for path, annotated in images]
    change = (
        compare_methods({"": make_method()}, enlarged)[""].recall.get_average_recall()
        - lists["1000"].recall.get_average_recall()
    )
    report_figure(
        "Change in AR when enlarged 4 times", f"{change:+.3f}", "≥ -0.03", change >= -0.03
    )

    _measure_large_jpeg(images, lists["1000"].milliseconds)
    for width, height in ((500, 375), (2000, 1500)):
        _measure_worst_cases(images, width, height)
    for width, height in ((1000, 750), (2000, 1500), (4000, 3000)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, added_bytes = pool.submit(
                _measure_full_size_cost, _make_mosaic(images, width, height)
            ).result()
        pixels = width * height
        cost = f"{1e9 * seconds / pixels:.0f} ns, {added_bytes / pixels:.0f} B"
        report_figure(f"Per pixel at full resolution, {width}×{height}", cost)


def _encode_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def _enlarge_image(path: Path, annotated: Any) -> tuple[bytes, Any]:
    with Image.open(path) as image:
        large = image.resize((4 * image.width, 4 * image.height), Image.Resampling.BICUBIC)
    return _encode_jpeg(large), annotated._replace(boxes=4 * annotated.boxes)


def _measure_large_jpeg(images: Labelled, voc_milliseconds: float) -> None:
    def decode_downscaled(file: bytes) -> list[Any]:
        with Image.open(io.BytesIO(file)) as image:
            image.draft("RGB", (500, 375))
            image.load()
        return []

    files = [
        (_encode_jpeg(Image.open(path).resize((4000, 3000))), annotated)
        for path, annotated in images[:20]
    ]
    results = compare_methods({"decode": decode_downscaled, "whole": make_method()}, files)
    total, limit = results["whole"].milliseconds, results["decode"].milliseconds
    limit += 2 * voc_milliseconds
    report_figure("A 12-megapixel JPEG", f"{total:.1f} ms", f"≤ {limit:.1f} ms", total <= limit)


def _make_mosaic(images: Labelled, width: int, height: int) -> Pixels:
    """Photographs side by side, since an enlarged one would have few edges for its size."""
    canvas = Image.new("RGB", (width, height))
    corners = [(x, y) for y in range(0, height, 375) for x in range(0, width, 500)]
    for corner, (path, _) in zip(corners, images, strict=False):
        canvas.paste(Image.open(path).resize((500, 375)), corner)
    return np.array(canvas)


def _measure_worst_cases(images: Labelled, width: int, height: int) -> None:
    rng = np.random.default_rng(0)
    y, x = np.indices((height, width))
    page = np.full((height, width, 3), 255, np.uint8)
    for baseline in range(14, height, 14):
        line = "".join(rng.choice(list("etaoinshrdlucmfwyp    "), width // 4))
        cv2.putText(page, line, (4, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0))
    patterns = {
        "Noise": rng.integers(0, 256, (height, width, 3), np.uint8),
        **{f"Checkerboard of {n}": (x // n + y // n) % 2 == 0 for n in (1, 2, 4, 8, 16)},
        "Text": page,
    }
    mosaics = [_make_mosaic(images[16 * k :], width, height) for k in range(8)]
    baseline_seconds = np.mean([_time_full_size(mosaic) for mosaic in mosaics])
    for name, rgb in patterns.items():
        ratio = _time_full_size(rgb) / baseline_seconds
        report_figure(
            f"{name}, against a photograph, {width}×{height}", f"{ratio:.1f}×", "≤ 5×", ratio <= 5
        )


def _time_full_size(rgb: Pixels) -> float:
    def time_one_call() -> float:
        start_time = time.process_time()
        edgeboxes.propose(rgb, working_pixels=MAX_PIXELS)
        return time.process_time() - start_time

    return min(time_one_call(), time_one_call())


def _measure_full_size_cost(rgb: Pixels) -> tuple[float, int]:
    """Seconds, and the bytes by which this process's peak memory exceeds its initial size."""
    cv2.setNumThreads(1)
    edgeboxes.propose(rgb[:100, :100])
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    seconds = _time_full_size(rgb)
    return seconds, read_peak_bytes(os.getpid()) - before
