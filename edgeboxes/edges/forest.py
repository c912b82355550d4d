"""Structured Edges (Dollár and Zitnick, 2013), the paper's own detector, run by OpenCV."""

import gzip
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeboxes.errors import UsageError

_MIN_SIDE = 32  # The forest's patch size.


class Forest:
    def __init__(self, model: Path) -> None:
        try:
            # OpenCV crashes, dividing by zero, on a YAML file that lacks these options.
            with (gzip.open if model.suffix == ".gz" else open)(model, "rb") as file:
                if not any(b"shrinkNumber" in line for line in file):
                    raise ValueError("it lacks the forest's options")
            self._forest = cv2.ximgproc.createStructuredEdgeDetection(str(model))
        except (cv2.error, SystemError, ValueError, EOFError, gzip.BadGzipFile) as error:
            raise UsageError(
                f"{model} is not a Structured Edges model in OpenCV's format "
                "(a network's name ends in .onnx)"
            ) from error

    def __call__(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        height, width, _ = rgb.shape
        bottom, right = max(_MIN_SIDE - height, 0), max(_MIN_SIDE - width, 0)
        padded = cv2.copyMakeBorder(rgb, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
        strength = self._forest.detectEdges(padded / np.float32(255))
        return np.ascontiguousarray(strength[:height, :width])
