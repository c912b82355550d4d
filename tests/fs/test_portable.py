"""`propose` and `open_dataset` need nothing that only Unix has."""

import subprocess
import sys
from pathlib import Path

# Libraries choose by `sys.platform`, so only this package is shown a system without these.
SCRIPT = """
import builtins, os, signal, sys, types

MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
MISSING_ATTRIBUTES = {
    os: "fork getuid O_NONBLOCK pread register_at_fork sched_getaffinity sysconf uname",
    signal: "alarm setitimer SIGALRM SIGHUP SIGKILL",
}
real_import = builtins.__import__

def windows_import(name, namespace=None, *rest, **options):
    module = real_import(name, namespace, *rest, **options)
    if not (namespace or {}).get("__name__", "").startswith("edgeboxes"):
        return module
    if name in MODULES:
        raise ModuleNotFoundError(name)
    if module in (os, signal):
        missing = MISSING_ATTRIBUTES[module].split()
        return types.SimpleNamespace(**{k: v for k, v in vars(module).items() if k not in missing})
    return module

builtins.__import__ = windows_import
import edgeboxes, edgeboxes.fs.s3

assert len(edgeboxes.propose(sys.argv[1]).boxes)
dataset = edgeboxes.open_dataset(sys.argv[2])
assert any(len(proposals.boxes) for proposals in dataset)
"""


def test_propose_and_open_dataset_work_without_unix(tmp_path):
    from PIL import Image

    image = Image.new("RGB", (160, 120))
    image.paste("white", (40, 30, 110, 90))
    image.save(tmp_path / "x.png")
    output = next((Path(__file__).parents[1] / "store/format-1").rglob("manifest.json")).parent
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "x.png", output], check=True)
