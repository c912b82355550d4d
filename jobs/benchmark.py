"""Measure speed, recall and memory against their targets. See docs/benchmarks.md.

python jobs/benchmark.py DATA [NAME ...]
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

BENCHMARKS = (
    "proposals",
    "scores",
    "sizes",
    "startup",
    "job",
    "job_scale",
    "planning",
    "s3_get",
    "sources",
    "demand",
    "reading",
    "key_index",
    "pseudo_labels",
)
ON_REQUEST = ("alternatives", "detector")  # Selective Search alone takes longer than all the rest.


def main() -> None:
    all_names = ", ".join(BENCHMARKS + ON_REQUEST)
    parser = argparse.ArgumentParser(description="Measure edgeboxes. Run nothing else meanwhile.")
    parser.add_argument("data", type=Path, help="directory with voc2007, coco and forest.yml.gz")
    parser.add_argument("names", nargs="*", default=BENCHMARKS, metavar="NAME", help=all_names)
    options = parser.parse_args()
    for name in options.names:
        if name not in BENCHMARKS + ON_REQUEST:
            parser.error(f"there is no benchmark {name!r}: choose from {all_names}")
    if not (options.data / "voc2007").is_dir():
        parser.error(f"{options.data} has no voc2007 directory: see docs/benchmarks.md")

    sys.path.insert(0, str(Path(__file__).parents[1]))  # For `jobs`, and the tests' S3 servers.
    for name in options.names:
        print(f"\n== {name}", flush=True)
        import_module(f"jobs.benchmarks.{name}").run(options.data.resolve())
    if missed_targets := import_module("jobs.benchmarks.figures").missed_targets:
        sys.exit(f"\nMissed: {'; '.join(missed_targets)}")


if __name__ == "__main__":
    main()
