"""`edgeboxes.run`, `status` and `verify`, called as a notebook or a scheduler would."""

import json
import pickle
import signal
import sys

import pytest

import edgeboxes
from edgeboxes.cli.main import main
from edgeboxes.errors import TooManyFailedError, UsageError
from edgeboxes.job.execution.in_process import InProcessExecutor
from tests.support.jobs import assert_output_contains, put_images, run_process

# With no `__main__` guard, as users write such scripts.
PROGRAM = """
import json, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import edgeboxes

def run_job(name):
    return edgeboxes.run("images", name, workers=1, shard_size=2, max_boxes=20).computed

def get_state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM)

results = {"in a thread": ThreadPoolExecutor().submit(run_job, "thread").result()}
before = get_state()
results["second"] = run_job("second")
results["untouched"] = get_state() == before and "ray" not in sys.modules

import psutil, ray
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
worker = ray.remote(lambda: "edgeboxes.api" in sys.modules)
results["worker before"] = ray.get(worker.remote())
kept = ray.put("kept")
results["on caller's Ray"] = run_job("callers")
results["afterwards"] = ray.get(kept)
pool = [process for process in psutil.Process().children(recursive=True)
        if process.name().startswith("ray::")]
results["caller's worker computed"] = any(
    "onnxruntime" in region.path for process in pool for region in process.memory_maps()
)
json.dump(results, open("results.json", "w"))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("program")
    images = put_images(directory / "images", 2)
    (directory / "program.py").write_text(PROGRAM)
    run_process(sys.executable, "program.py", cwd=directory)
    for name in ("thread", "second", "callers"):
        assert_output_contains(directory / name, images, max_boxes=20)
    return json.loads((directory / "results.json").read_text())


def test_run_works_in_a_thread(results):
    assert results["in a thread"] == 2


def test_run_works_twice_in_one_process(results):
    assert results["second"] == 2


def test_run_leaves_process_able_to_start_its_own_ray(results):
    assert results["untouched"] and results["worker before"] is False


@pytest.mark.oldest_ray
def test_run_uses_callers_ray_and_leaves_it_running(results):
    assert results["on caller's Ray"] == 2 and results["caller's worker computed"]
    assert results["afterwards"] == "kept"


def test_reports_contain_the_counts_that_commands_print(cli, locations, capsys):
    source, output = locations
    put_images(source, 3)
    options = {"progress": False, "executor": InProcessExecutor()}
    summary = edgeboxes.run(source, output, preset="fast", max_boxes=7, **options)
    assert (summary.computed, summary.images, summary.boxes, summary.failed) == (3, 3, 21, 0)
    assert capsys.readouterr() == ("", "") and "3 images with 21 boxes" in str(summary)
    assert pickle.loads(pickle.dumps(summary)) == summary

    status = edgeboxes.status(output)
    assert (status.state, status.totals["boxes"], list(status.failures())) == ("finished", 21, [])
    assert json.loads(cli("status", output, "--json")) == status.as_dict()
    assert edgeboxes.verify(output).intact
    shard = next((output / "shards").iterdir())
    shard.write_bytes(b"damaged")
    assert not edgeboxes.verify(output) and edgeboxes.status(output).damaged_shards == 1


def test_dry_run_leaves_callers_alarm_running(locations):
    put_images(locations[0], 3)
    signal.alarm(3600)
    try:
        assert edgeboxes.run(*locations, dry_run=True).to_compute == 3 and not locations[1].exists()
    finally:
        assert signal.alarm(0) > 0


def test_too_many_failed_error_carries_summary(locations):
    put_images(locations[0], 1)
    (locations[0] / "text.jpg").write_text("no image")
    with pytest.raises(TooManyFailedError, match=r"50\.00%") as caught:
        edgeboxes.run(*locations, executor=InProcessExecutor())
    assert pickle.loads(pickle.dumps(caught.value)).summary.failed == 1
    assert edgeboxes.run(*locations, max_failed="50%").failed == 1


def test_notebook_run_shows_bar(locations, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    put_images(locations[0], 1)
    edgeboxes.run(*locations, executor=InProcessExecutor())
    assert "\r" in (stderr_text := capsys.readouterr().err) and "\n" not in stderr_text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"limit": 0}, "--limit must be"),
        ({"limit": True}, "--limit must be"),
        ({"workers": 1.5}, "--workers must be"),
        ({"max_failed": 5}, "--max-failed must be"),
        ({"prune": "False"}, "prune must be True or False"),
        ({"source_anonymous": "False"}, "anonymous must be True or False"),
        ({"header": -1}, "--header must be"),
        ({"exif": "no"}, "--exif must be"),
        ({"overwrit": True}, "did you mean 'overwrite'"),
        ({"maxBoxes": 5}, "did you mean 'max_boxes'"),
        ({"edgeMinMag": 0.1}, "did you mean 'min_edge_magnitude'"),
    ],
)
def test_run_rejects_invalid_keyword(options, expected, locations):
    with pytest.raises(UsageError, match=expected):
        edgeboxes.run(*locations, **options)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--edgeMinMag", "0.1"], "did you mean --min-edge-magnitude?"),
        (["--edge-min-mag=0.1"], "did you mean --min-edge-magnitude?"),
        (["--shard_size", "5"], "did you mean --shard-size?"),
        (["--output-endpiont=http://a:hunter2@127.0.0.1"], "did you mean --output-endpoint?"),
        (["http://a:hunter2@127.0.0.1"], "too many arguments"),
    ],
)
def test_cli_rejects_unknown_option_without_printing_its_value(arguments, expected, capsys):
    assert main(["run", "images", "out", *arguments]) == 2
    assert expected in (error := capsys.readouterr().err) and "hunter2" not in error
