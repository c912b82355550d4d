"""The command from end to end, on real Ray."""

import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

import edgeboxes
from edgeboxes.fs import parse_location
from tests.support.images import make_jpeg
from tests.support.jobs import assert_output_contains, put_images, run_cli, start_cli, wait_until
from tests.support.offline import find_free_port
from tests.support.s3_server import SECRET_KEY


@pytest.mark.oldest_ray
def test_run_from_s3_to_s3(bucket):
    source, output = f"{bucket}/images", f"{bucket}/out"
    images = put_images(source, 9)
    (parse_location(source) / "cut.jpg").write(make_jpeg()[:1500])
    with start_cli("run", source, output, "--max-failed", "10%", "--max-boxes", 50) as run:
        assert run.wait() == 0, run.output
        wait_until(lambda: not run.list_descendant_pids(), 30)
        run_output = run.output
    assert (
        "Starting on 10 images" in run_output
        and "  cut.jpg: " in run_output
        and "\r" not in run_output
    )
    assert_output_contains(output, images, {"cut.jpg": "corrupt"}, max_boxes=50)
    assert len(edgeboxes.open_dataset(output)["0003.jpg"].boxes) > 0
    file_contents = [
        (parse_location(output) / info.name).read() for info in parse_location(output).walk()
    ]
    assert not any(SECRET_KEY.encode() in data for data in [*file_contents, run_output.encode()])
    assert "intact" in run_cli("verify", output)


def test_terminal_run_shows_bar_and_leaves_home_unchanged(locations):
    source, output = locations
    images = put_images(source, 4)
    home_entries = set(os.listdir(os.environ["HOME"]))  # noqa: PTH208
    controller_fd, terminal_fd = pty.openpty()
    arguments = [sys.executable, "-m", "edgeboxes", "run", source, output, "--workers", "1"]
    termios.tcsetwinsize(terminal_fd, (24, 100))
    with subprocess.Popen(arguments, stdout=terminal_fd, stderr=terminal_fd) as run:
        os.close(terminal_fd)
        terminal_output = b""
        with suppress(OSError):  # Linux reports the end of a terminal as an error.
            while chunk := os.read(controller_fd, 4096):
                terminal_output += chunk
    os.close(controller_fd)
    assert run.returncode == 0, terminal_output
    assert b"%|" in terminal_output and b" left" in terminal_output
    assert_output_contains(output, images)
    assert set(os.listdir(os.environ["HOME"])) == home_entries  # noqa: PTH208


def test_run_rejects_address_without_listener(locations):
    put_images(locations[0], 1)
    run_output = run_cli("run", *locations, "--address", f"127.0.0.1:{find_free_port()}", status=2)
    assert run_output.splitlines()[-1].startswith("edgeboxes: cannot join Ray at 127.0.0.1:")
