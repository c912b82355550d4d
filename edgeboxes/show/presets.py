"""The preset that an output was run with, inferred from the parameters that it records."""

import json
from dataclasses import asdict
from typing import Any

from edgeboxes.parameters import PRESETS


def find_nearest_preset(parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of the preset that differs least from `parameters`, and those that differ."""
    # Through JSON, like the manifest's, so that a pair is a list on both sides.
    presets = json.loads(json.dumps({name: asdict(preset) for name, preset in PRESETS.items()}))
    differences = {
        name: {key: value for key, value in parameters.items() if preset.get(key, value) != value}
        for name, preset in presets.items()
    }
    return min(differences.items(), key=lambda item: len(item[1]))
