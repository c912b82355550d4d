"""The job's CPU time on each kind of source, planning large lists, and a list with dead URLs."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import cv2

import edgeboxes
from edgeboxes.fs import parse_location
from edgeboxes.job.execution.in_process import InProcessExecutor
from edgeboxes.job.planning.output_state import read_output_state
from edgeboxes.job.planning.planner import plan_job
from edgeboxes.job.spec import Job
from edgeboxes.parameters import resolve_parameters
from edgeboxes.sources.detect import open_source
from edgeboxes.store.output import Output
from edgeboxes.utils.database import open_temporary_database
from jobs.benchmarks.figures import report_figure
from tests.support.annotations import write_coco, write_voc
from tests.support.datasets import make_parquet, make_tar, write_files
from tests.support.offline import find_free_port
from tests.support.scripted_server import Request, Response, ScriptedServer

ROUND_COUNT = 3
IMAGE_COUNT = 150
LIST_LINE_COUNT = 200_000
COCO_IMAGE_COUNT, COCO_OBJECT_COUNT = 11_829, 86_000  # A tenth of train2017.
URL_COUNT, DEAD_URL_INTERVAL = 10_000, 20
# 302 redirects to itself, and 0 is a host that refuses connections.
DEAD_URL_STATUSES = (404, 451, 500, 503, 429, 302, 0)

Case = Callable[[], None]


def run(data: Path) -> None:
    for measure in (measure_source_kinds, measure_planning, measure_dead_urls):
        with tempfile.TemporaryDirectory() as directory:
            measure(data, Path(directory))


def _measure_interleaved(cases: dict[str, Case], clock: Callable[[], float]) -> dict[str, float]:
    """Return each case's median seconds over rounds that run every case once."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUND_COUNT):
        for name, case in cases.items():
            start_time = clock()
            case()
            seconds[name].append(clock() - start_time)
    return {name: median(values) for name, values in seconds.items()}


def _run_job(source: Path, image_count: int, failed_count: int = 0, **options: object) -> None:
    """Run in this process, so that Ray's start-up does not dilute the differences."""
    with tempfile.TemporaryDirectory() as output:
        summary = edgeboxes.run(source, output, executor=InProcessExecutor(), **options)
    assert (summary.images, summary.failed) == (image_count, failed_count)


def _list_images(data: Path) -> list[Path]:
    return sorted((data / "voc2007" / "JPEGImages").glob("*.jpg"))


def measure_source_kinds(data: Path, directory: Path) -> None:
    images = {path.name: path.read_bytes() for path in _list_images(data)[:IMAGE_COUNT]}
    cases: dict[str, Case] = {
        name: partial(_run_job, source, IMAGE_COUNT, **options)
        for name, source, options in _write_sources(images, directory)
    }
    cases["Directory"]()  # Compiles or loads the kernels.
    seconds = _measure_interleaved(cases, time.process_time)
    baseline = seconds.pop("Directory")
    report_figure("Directory, CPU time per image", f"{1000 * baseline / IMAGE_COUNT:.1f} ms")
    for name, measured in seconds.items():
        fraction = baseline / measured
        report_figure(
            f"{name}, of the directory's rate", f"{fraction:.0%}", "≥ 90%", fraction >= 0.9
        )


def _write_sources(images: dict[str, bytes], directory: Path) -> Iterator[tuple[str, Path, dict]]:
    image_root, members = directory / "voc" / "JPEGImages", list(images.items())
    write_files(image_root, images)
    write_voc(image_root.parent, {name.removesuffix(".jpg"): (0, 0, []) for name in images})
    write_coco(directory / "coco.json", dict.fromkeys(images, (0, 0, [])))
    column = [{"bytes": content, "path": name} for name, content in members]
    files = {f"tars/{index}.tar": make_tar(members[index::10]) for index in range(10)}
    files["one.tar"] = make_tar(members)
    files["list.csv"] = "\n".join(["path", *images]).encode()
    files["a.parquet"] = make_parquet({"image": column}, row_group_size=50)
    write_files(directory, files)
    yield "Directory", image_root, {}
    yield "Glob", image_root / "*.jpg", {}
    yield "List", directory / "list.csv", {"image_root": image_root}
    yield "COCO", directory / "coco.json", {"image_root": image_root}
    yield "VOC", image_root.parent, {"split": "train"}
    yield "Ten tars", directory / "tars", {}
    yield "One tar", directory / "one.tar", {}
    yield "Parquet", directory / "a.parquet", {}


def measure_planning(data: Path, directory: Path) -> None:
    # Links to one directory give any number of distinct paths to real files.
    images = _list_images(data)
    links = [f"{index:04}" for index in range(LIST_LINE_COUNT // len(images) + 1)]
    for link in links:
        (directory / link).symlink_to(images[0].parent)
    paths = [f"{link}/{image.name}" for link in links for image in images][:LIST_LINE_COUNT]
    (directory / "list.txt").write_text("\n".join(paths))
    rows = (f"{path},{index % 1000}" for index, path in enumerate(paths))
    (directory / "list.csv").write_text("\n".join(["path,label", *rows]))
    _write_large_coco(data / "coco/instances.json", paths[:COCO_IMAGE_COUNT], directory / "c.json")

    counts = {"list.txt": LIST_LINE_COUNT, "list.csv": LIST_LINE_COUNT, "c.json": COCO_IMAGE_COUNT}
    cases: dict[str, Case] = {n: partial(_plan, directory / n, c) for n, c in counts.items()}
    seconds = _measure_interleaved(cases, time.process_time)
    for file, name, limit in (
        ("list.txt", f"a list of {LIST_LINE_COUNT:,} local files", 6),
        ("list.csv", "the same as CSV", 6),
        ("c.json", "a tenth of COCO train2017", 3),
    ):
        is_met = seconds[file] < limit
        report_figure(f"CPU time to plan {name}", f"{seconds[file]:.1f} s", f"< {limit} s", is_met)


def _write_large_coco(sample: Path, paths: list[str], file: Path) -> None:
    """Repeat real records, polygons included."""
    document = json.loads(sample.read_bytes())
    image, objects = document["images"][0], document["annotations"]
    document["images"] = [image | {"id": n, "file_name": path} for n, path in enumerate(paths)]
    document["annotations"] = [
        record | {"id": n, "image_id": n % len(paths)}
        for n, record in enumerate(islice(cycle(objects), COCO_OBJECT_COUNT))
    ]
    file.write_text(json.dumps(document, separators=(",", ":")))


def _plan(source: Path, image_count: int) -> None:
    job = Job(
        open_source(source), Output(parse_location(source.parent / "out")), resolve_parameters()
    )
    with open_temporary_database() as database:
        assert plan_job(database, job, read_output_state(job)).listing.image_count == image_count


def measure_dead_urls(data: Path, directory: Path) -> None:
    """Wall time, since retries wait without using the CPU. Small images hide little waiting."""
    thumbnail = cv2.resize(cv2.imread(str(_list_images(data)[0])), (96, 64))
    body = cv2.imencode(".jpg", thumbnail)[1].tobytes()

    def respond(request: Request) -> Response:
        status = int(request.path.split("/")[-1].removesuffix(".jpg"))
        return Response(status, body if status == 200 else b"", {"Location": request.path})

    with ScriptedServer(respond) as server:
        urls = [f"{server.url}/{index:05}/200.jpg" for index in range(URL_COUNT)]
        (directory / "clean.txt").write_text("\n".join(urls))
        dead_host = f"http://127.0.0.1:{find_free_port()}"
        dead_indexes = range(DEAD_URL_INTERVAL // 2, URL_COUNT, DEAD_URL_INTERVAL)
        for index, status in zip(dead_indexes, cycle(DEAD_URL_STATUSES)):
            urls[index] = f"{server.url if status else dead_host}/{index:05}/{status}.jpg"
        (directory / "dead.txt").write_text("\n".join(urls))
        run_list = partial(_run_job, image_count=URL_COUNT, preset="fast", max_failed=0.1)
        cases: dict[str, Case] = {
            "clean": partial(run_list, directory / "clean.txt"),
            "dead": partial(run_list, directory / "dead.txt", failed_count=len(dead_indexes)),
        }
        seconds = _measure_interleaved(cases, time.monotonic)
    report_figure(f"A clean list of {URL_COUNT:,} URLs", f"{seconds['clean']:.1f} s")
    ratio = seconds["dead"] / seconds["clean"]
    report_figure("With 5% dead URLs, times the clean list", f"{ratio:.2f}×", "≤ 2×", ratio <= 2)
