"""Which files the model parameters name. Free of Numba and OpenCV, so that a driver can use it."""

import hashlib
from pathlib import Path

from edgeboxes.errors import UsageError
from edgeboxes.parameters import MODEL_PARAMETERS

SHIPPED_NETWORK = Path(__file__).with_name("network.onnx")


def get_model_path(value: str, parameter: str = "edges") -> Path | None:
    """The file that a model parameter's value names, or None if it needs no model."""
    if value == MODEL_PARAMETERS[parameter]:
        return None
    path = SHIPPED_NETWORK if value == "net" else Path(value).expanduser()
    if not path.is_file():
        raise UsageError(
            f"{parameter} must be 'net', {MODEL_PARAMETERS[parameter]!r} or a model file, "
            f"and {path} is not a file"
        )
    return path


def compute_model_checksum(value: str, parameter: str = "edges") -> str | None:
    path = get_model_path(value, parameter)
    return None if path is None else hashlib.sha256(path.read_bytes()).hexdigest()
