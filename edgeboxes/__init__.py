"""Edge Boxes object proposals for large image datasets."""

import os

import lazy_loader

__version__ = "0.3.0"

# ONNX Runtime reads this on import. Without it, it sends telemetry every few seconds, even after
# `disable_telemetry_events`.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The names in __init__.pyi are imported on first use, so a trainer that only reads proposals never
# loads Numba or OpenCV.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
