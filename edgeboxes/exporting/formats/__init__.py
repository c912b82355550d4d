"""One module per export format, named after the format, with its exporter class as `EXPORTER`.

The modules are listed without being imported, so that `--help` does not load NumPy.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from edgeboxes.errors import UsageError

if TYPE_CHECKING:
    from edgeboxes.exporting.base import Exporter

FORMATS = tuple(module.name.replace("_", "-") for module in iter_modules(__path__))


def load_exporter_class(format: str) -> "type[Exporter]":
    if format not in FORMATS:
        raise UsageError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
    return import_module(f"{__name__}.{format.replace('-', '_')}").EXPORTER
