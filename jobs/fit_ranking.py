"""Fit the ranking's coefficients on annotated images. See docs/networks.md.

python jobs/fit_ranking.py --dataset VOC/JPEGImages VOC fit --dataset coco/train2017 instances.json
"""

import argparse
import json
from pathlib import Path

from edgeboxes.core.ranking import MODELS_PATH, get_model_name
from edgeboxes.errors import UsageError
from edgeboxes.parameters import resolve_parameters
from edgeboxes.training.annotated import read_annotated_files
from edgeboxes.training.ranking import fit_ranking_model


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the coefficients of the ranking.")
    parser.add_argument(
        "--dataset", nargs="+", action="append", required=True, help="IMAGES ANNOTATIONS [SPLIT]"
    )
    parser.add_argument("--network", default="net", help="a network of jobs/train_network.py")
    parser.add_argument("--output", type=Path, default=MODELS_PATH, help="default: the package's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    network = {"edges": options.network, "descriptors": options.network}
    models = {}
    try:
        files = read_annotated_files(options.dataset)
        for overrides in ({}, {"edges": "gradient"}, {"descriptors": "none"}):
            default, fast, objects = (
                resolve_parameters(preset, **network | overrides)
                for preset in ("default", "fast", "objects")
            )
            configurations = [default] if overrides else [default, fast]
            model = fit_ranking_model(files, configurations, objects, options.seed)
            models[get_model_name(default)] = model
    except UsageError as error:
        parser.error(str(error))
    options.output.write_text(json.dumps(models, indent=1) + "\n")


if __name__ == "__main__":
    main()
