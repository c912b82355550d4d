"""Each numeric parameter's minimum and maximum value."""

from dataclasses import fields

from edgeboxes.parameters import NumericRange, Parameters

_CHECKS = {spec.name: spec.metadata["check"] for spec in fields(Parameters)}
RANGES = {name: (c.low, c.high) for name, c in _CHECKS.items() if isinstance(c, NumericRange)}
