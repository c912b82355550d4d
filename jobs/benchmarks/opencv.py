"""OpenCV's Edge Boxes and Selective Search, giving boxes in our coordinates."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float32]
EdgeMaps = tuple[NDArray[np.float32], NDArray[np.float32]]


class EdgeBoxes:
    def __init__(self, data: Path) -> None:
        self._forest = cv2.ximgproc.createStructuredEdgeDetection(str(data / "forest.yml.gz"))

    def __call__(self, image: Path) -> Boxes:
        return boxes_from_maps(self.compute_edge_maps(image))

    def compute_edge_maps(self, image: Path) -> EdgeMaps:
        rgb = cv2.cvtColor(cv2.imread(str(image)), cv2.COLOR_BGR2RGB)
        strength = self._forest.detectEdges(rgb / np.float32(255))
        orientation = self._forest.computeOrientation(strength)
        return self._forest.edgesNms(strength, orientation), orientation


def boxes_from_maps(maps: EdgeMaps) -> Boxes:
    # A new object each time, since it keeps state. Its x and y count from 1, its sizes from 0.
    rectangles, _ = cv2.ximgproc.createEdgeBoxes(maxBoxes=1000).getBoundingBoxes(*maps)
    x, y, w, h = np.array(rectangles, np.float32).reshape(-1, 4).T
    return np.stack([x - 1, y - 1, x + w, y + h], axis=1)


def run_selective_search(image: Path) -> Boxes:
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.imread(str(image)))
    search.switchToSelectiveSearchFast()
    x, y, w, h = np.array(search.process()[:1000], np.float32).T
    return np.stack([x, y, x + w, y + h], axis=1)
