"""Running a network in ONNX Runtime, and decoding its edges and seeds."""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, kernel, uintp
from edgeboxes.core.seeds import SeedGrid, decode_seeds
from edgeboxes.edges import encoding
from edgeboxes.edges.encoding import EDGE_CELL, EDGE_OUTPUT, SEED_OUTPUTS, SEED_STRIDES
from edgeboxes.errors import UsageError

SIZE_MULTIPLE = 16
_FLOAT_OUTPUT = "cells"  # An edge network's other format: probabilities as floats.
_PROBE_SIDE = 64
_VALUES = (np.arange(256) - encoding.OUTPUT_ZERO) * encoding.OUTPUT_SCALE
# What each byte of an output stands for.
_PROBABILITIES = (1 / (1 + np.exp(-_VALUES))).astype(np.float32)
_DISTANCES = (encoding.DISTANCE_UNIT * np.exp(_VALUES * encoding.DISTANCE_SCALE)).astype(np.float32)

onnxruntime.disable_telemetry_events()


class Prediction(NamedTuple):
    edge_strength: Floats  # H×W, in [0, 1]
    seeds: SeedGrid | None


class Network:
    """A network that predicts edges, and also seeds if `has_seeds`."""

    def __init__(self, weights: Path) -> None:
        options = onnxruntime.SessionOptions()
        # No thread pool: the job has a process per core, and a pool would not survive a fork.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        # A memory plan is kept for every image size, which saves no time and grows with a dataset.
        options.enable_mem_pattern = False
        try:
            self._session = onnxruntime.InferenceSession(
                weights.read_bytes(), options, providers=["CPUExecutionProvider"]
            )
            self._takes_bytes = self._session.get_inputs()[0].type == "tensor(uint8)"
            names = {output.name for output in self._session.get_outputs()}
            self.has_seeds = names >= set(SEED_OUTPUTS)
            self._output_names = [EDGE_OUTPUT if EDGE_OUTPUT in names else _FLOAT_OUTPUT]
            self._output_names += SEED_OUTPUTS * self.has_seeds
            outputs = self._run(np.zeros((_PROBE_SIDE, _PROBE_SIDE, 3), np.uint8))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            reason = str(error).splitlines()[0]
            raise UsageError(f"{weights} is not an edge or seed network: {reason}") from error
        layouts = [(EDGE_CELL, EDGE_CELL**2), *((n, encoding.SEED_CHANNELS) for n in SEED_STRIDES)]
        for name, output, (cell, channels) in zip(
            self._output_names, outputs, layouts, strict=False
        ):
            expected = (_PROBE_SIDE // cell, _PROBE_SIDE // cell, channels)
            if output.shape != expected:
                raise UsageError(
                    f"{weights} is not an edge or seed network: its output {name!r} has the shape "
                    f"{output.shape}, not {expected}. Train one with jobs/train_network.py"
                )

    def predict(self, rgb: NDArray[np.uint8]) -> Prediction:
        height, width, _ = rgb.shape
        # Other networks may need every level of their pyramid to have an even size.
        multiple = SIZE_MULTIPLE if self.has_seeds else 32
        padded = cv2.copyMakeBorder(
            rgb, 0, -height % multiple, 0, -width % multiple, cv2.BORDER_REPLICATE
        )
        cells, *levels = self._run(padded)
        if cells.dtype == np.uint8:
            strength = _decode_edges(cells, _PROBABILITIES, width, height)
        else:
            rows = cells.reshape(*cells.shape[:2], EDGE_CELL, EDGE_CELL).transpose(0, 2, 1, 3)
            strength = rows.reshape(padded.shape[:2])[:height, :width]
        return Prediction(strength, _decode_seeds(levels, width, height) if levels else None)

    def predict_seeds(self, rgb: NDArray[np.uint8]) -> SeedGrid:
        """The sides of `rgb` must be multiples of `SIZE_MULTIPLE`."""
        return _decode_seeds(self._run(rgb)[1:], rgb.shape[1], rgb.shape[0])

    def _run(self, rgb: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """Each output as rows × columns × channels."""
        if self._takes_bytes:
            return [
                each[0] for each in self._session.run(self._output_names, {"pixels": rgb[None]})
            ]
        # A network in floats, as PyTorch exports it: channels first, and pixels from -1 to 1.
        planes = rgb.transpose(2, 0, 1)[None] / np.float32(127.5) - 1
        outputs = self._session.run(self._output_names, {"pixels": planes})
        return [each[0].transpose(1, 2, 0) for each in outputs]


def _decode_seeds(levels: list[NDArray[np.uint8]], width: int, height: int) -> SeedGrid:
    return decode_seeds(levels, SEED_STRIDES, _DISTANCES, _PROBABILITIES, (width, height))


@kernel
def _decode_edges(cells: NDArray[np.uint8], table: Floats, width: int, height: int) -> Floats:
    """Each cell's channels as the pixels of a square, converted by `table`."""
    strength, row = np.empty((height, width), np.float32), np.empty(cells.shape[1], np.uint32)
    # One row of a cell is four bytes, which are moved as one item.
    cell_rows, row_bytes = cells.view(np.uint32), row.view(np.uint8)
    for y in range(height):
        for column in range(len(row)):
            row[column] = cell_rows[uintp(y // EDGE_CELL), column, uintp(y % EDGE_CELL)]
        for x in range(width):
            strength[y, x] = table[row_bytes[x]]
    return strength
