import sys

from edgeboxes.job.progress import open_progress_display
from edgeboxes.store.progress import Progress


def test_bar_is_drawn_when_first_shard_finishes_immediately(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = Progress(None, state="running", planned=4, seconds=1)
    with open_progress_display(True) as on_progress:
        on_progress(progress)
        progress.computed = 1
        on_progress(progress)
    stderr_text = capsys.readouterr().err
    assert " 25%|" in stderr_text and "1 of 4 images, 1.0 per second, 3 s left" in stderr_text
