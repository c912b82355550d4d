"""The start-up time of a new process, as the median CPU time of interleaved rounds."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from jobs.benchmarks.figures import report_figure

_PROPOSE_PROGRAM = "import sys, edgeboxes; edgeboxes.propose(sys.argv[1])"


def run(data: Path, round_count: int = 3) -> None:
    image = min((data / "voc2007" / "JPEGImages").iterdir())
    rounds = [_measure_round(image) for _ in range(round_count)]
    cold, warm, help_seconds = map(median, zip(*rounds, strict=True))
    report_figure("First boxes on a new machine, CPU time", f"{cold:.1f} s")
    report_figure("First boxes in a second process, CPU time", f"{warm:.2f} s", "< 3 s", warm < 3)
    report_figure(
        "edgeboxes --help, CPU time", f"{help_seconds:.2f} s", "< 0.5 s", help_seconds < 0.5
    )


def _measure_round(image: Path) -> tuple[float, float, float]:
    """Return the times of `propose` with an empty and a filled Numba cache, and of `--help`."""
    with tempfile.TemporaryDirectory() as cache_directory:
        cold, warm = (
            _measure_python("-c", _PROPOSE_PROGRAM, str(image), NUMBA_CACHE_DIR=cache_directory)
            for _ in range(2)
        )
    return cold, warm, _measure_python("-m", "edgeboxes", "--help")


def _measure_python(*arguments: str, **variables: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, *arguments]
    subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
