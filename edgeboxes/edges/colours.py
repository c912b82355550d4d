"""The table of colours that the core's ranking reads."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.surround import COLOUR_CELL


def integrate_colours(rgb: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The integral image of the image's cells, in 8-bit Lab."""
    rows, columns = (-(-side // COLOUR_CELL) for side in rgb.shape[:2])
    lab = cv2.cvtColor(
        cv2.resize(rgb, (columns, rows), interpolation=cv2.INTER_LINEAR_EXACT), cv2.COLOR_RGB2Lab
    )
    return np.asarray(cv2.integral(lab, sdepth=cv2.CV_64F))
