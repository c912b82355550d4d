"""Injects decoder faults into `decode_image`, in processes with this directory on PYTHONPATH.

The text after `POISON:`, at the end of an image's bytes, selects the fault.
"""

import ctypes
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


def _inject_fault(data):
    _, marker, fault = data.partition(b"POISON:")
    if fault == b"crash":
        os.abort()
    elif fault == b"hang":
        ctypes.PyDLL(None).sleep(3600)  # Holds the interpreter lock, as a kernel would.
    elif fault == b"memory":
        # One request for more than any node has, so no memory is actually used.
        try:
            bytearray(1 << 46)
        except MemoryError:
            os.kill(os.getpid(), 9)
    elif marker:  # A `DecodeBarrier`: block while the named directory contains `closed`.
        barrier = Path(fault.decode())
        (barrier / f"{os.getpid()}.pid").touch()
        while (barrier / "closed").exists():
            time.sleep(0.02)


class _Finder:
    """Wraps `decode_image` on import, so that Ray's other processes do not import it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "edgeboxes.image.decode":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            decode_image = module.decode_image

            def decode_with_fault(data, **options):
                _inject_fault(data)
                return decode_image(data, **options)

            module.decode_image = decode_with_fault

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, _Finder)
