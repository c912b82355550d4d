"""What the command line adds to the Python functions: JSON output, redaction and signals."""

import json
import os
import signal

import pytest

import edgeboxes
from edgeboxes.cli.main import main
from edgeboxes.errors import EdgeBoxesError
from tests.support.jobs import put_images

SIGNED_URL = "https://host.invalid/a.jpg?sig=hunter2"


def test_run_json_prints_one_object_on_exit_status_3_with_the_counts_of_status(cli, locations):
    source, output = locations
    put_images(source, 12)
    cli("run", *locations, "--max-boxes", 5)
    (source / "0000.jpg").unlink()
    (source / "empty.jpg").touch()
    cli("run", *locations, "--max-boxes", 5, "--json", status=3)
    summary = json.loads(cli.stdout)
    expected = {"images": 12, "failed": 1, "computed": 1, "dropped": 1, "retained": 1}
    assert expected.items() <= summary.items()

    status = json.loads(cli("status", output, "--json"))
    status_counts = status["totals"] | status["run"]
    counts = {name: value for name, value in summary.items() if isinstance(value, int | dict)}
    assert counts.items() <= status_counts.items()


def test_dry_run_json_prints_one_object(cli, locations):
    put_images(locations[0], 2)
    cli("run", *locations, "--dry-run", "--json")
    assert json.loads(cli.stdout)["to_compute"] == 2


@pytest.mark.parametrize("error_type", [EdgeBoxesError, OSError, RuntimeError])
def test_error_is_redacted_on_stderr_and_in_progress_file(cli, locations, capsys, error_type):
    def raise_error():
        raise error_type(f"cannot read {SIGNED_URL}")

    put_images(locations[0], 1)
    cli.before_task = raise_error
    assert main(["run", *map(str, locations)], cli.create_executor()) == 1
    for text in (capsys.readouterr().err, (locations[1] / "progress.json").read_text()):
        assert "host.invalid/a.jpg" in text and "hunter2" not in text


def test_argument_error_is_redacted(cli, capsys):
    with pytest.raises(SystemExit):
        cli("export", "output", "file", "--format", SIGNED_URL)
    assert "invalid choice" in (error := capsys.readouterr().err) and "hunter2" not in error


def test_sigterm_runs_cleanup_and_restores_handler_in_any_command(cli, monkeypatch):
    cleanup_calls = []

    def verify(**options):
        try:
            os.kill(os.getpid(), signal.SIGTERM)
        finally:
            cleanup_calls.append(options["output"])

    monkeypatch.setattr(edgeboxes, "verify", verify)
    handler = signal.getsignal(signal.SIGTERM)
    cli("verify", "output", status=130)
    assert cleanup_calls == ["output"] and signal.getsignal(signal.SIGTERM) == handler
