"""A self-contained HTML report on an output."""

import re
from itertools import islice

import jinja2

from edgeboxes.annotations import redact_name
from edgeboxes.evaluation.recall import IOU_THRESHOLDS
from edgeboxes.fs import redact_secrets
from edgeboxes.show import GENERATOR
from edgeboxes.show.presets import find_nearest_preset
from edgeboxes.show.sample import Card
from edgeboxes.store.reader import Dataset

# These limit the page to a few megabytes for an output of any size.
MAX_BOXES = 5000
_MAX_LISTED_FAILURES = 500

_SLIDER_STOPS = (0, 1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000, 2000, 3000)
# Without annotations or a score threshold. More boxes would obscure the objects.
_INITIAL_BOX_COUNT = 5

# Earlier releases took `https:/user:password@host/a.jpg` for a path, and quoted it in errors.
_USERINFO_IN_PATH = re.compile(r"(?<=/)[^\s/:]*:[^\s/]*@")


def redact_text(text: object) -> str:
    """Remove anything that could be a credential from a key, a location or an error message."""
    words = redact_secrets(str(text)).split(" ")
    redacted = (word if word.endswith("?") else redact_name(word) for word in words)
    return _USERINFO_IN_PATH.sub("", " ".join(redacted))


def render_page(dataset: Dataset, cards: list[Card], matched_by_name: int) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("edgeboxes", "show"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"grouped": "{:,}".format, "redact": redact_text}
    max_box_count = max((len(card.image.boxes) for card in cards), default=0)
    stops = [stop for stop in _SLIDER_STOPS if stop < max_box_count] + [max_box_count]
    is_annotated = any(card.objects is not None for card in cards)
    initial_box_count = max_box_count
    if not is_annotated and dataset.score_threshold is None:
        initial_box_count = min(max_box_count, _INITIAL_BOX_COUNT)
    manifest = dataset.manifest
    preset, changes = find_nearest_preset(manifest.settings.parameters)
    failure_tables = dataset.iter_index(["key", "error"], failed_only=True)
    failures = (row for table in failure_tables for row in table.to_pylist())
    return templates.get_template("page.html").render(
        generator=GENERATOR,
        output=dataset.name,
        manifest=manifest,
        preset=preset,
        changes=changes,
        score_threshold=dataset.score_threshold,
        failures=list(islice(failures, _MAX_LISTED_FAILURES)),
        cards=cards,
        annotated=is_annotated,
        matched_by_name=matched_by_name,
        thresholds=IOU_THRESHOLDS,
        stops=stops,
        initial_stop=stops.index(initial_box_count),
        drawings=[
            {"boxes": card.image.boxes.astype(int).tolist(), "objects": card.objects}
            for card in cards
        ],
    )
