"""`edgeboxes show`: chooses the figure or the report, and overwrites no file but its own."""

import posixpath
from typing import Any

from edgeboxes.errors import UsageError
from edgeboxes.fs import Location, LocationLike, StorageOptions, parse_location
from edgeboxes.image.decode import load_image
from edgeboxes.matching import read_optional_annotations
from edgeboxes.options import parse_integer
from edgeboxes.parameters import Parameters, resolve_parameters
from edgeboxes.show import GENERATOR
from edgeboxes.show.page import MAX_BOXES, redact_text, render_page
from edgeboxes.show.sample import add_thumbnails, sample_cards
from edgeboxes.store.box_filter import BoxFilter
from edgeboxes.store.reader import Dataset
from edgeboxes.utils.formatting import Report, escape_control_characters


def show(subject: LocationLike, file: LocationLike | None, **options: Any) -> Report:
    """`options` contains the options of `edgeboxes show` that have a value."""
    location = parse_location(subject, StorageOptions.from_keywords("output", options))
    if location.exists():
        default_name, render = f"{posixpath.splitext(location.name)[0]}-stages.png", _draw_stages
    elif next(location.list_children(), None):
        default_name, render = f"{location.name}-report.html", _render_report
    else:
        raise UsageError(f"{location} does not exist, or is empty")
    destination, suffix = parse_location(file or default_name), posixpath.splitext(default_name)[1]
    if not destination.name.lower().endswith(suffix):
        raise UsageError(f"cannot write to {destination}: FILE must end in {suffix}")
    # The shell can expand `show *.png` so that FILE is one of the user's images.
    if destination.exists() and GENERATOR.encode() not in destination.read(0, 256):
        raise UsageError(
            f"{destination} exists and was not written by `{GENERATOR}`: choose another FILE"
        )
    data, notes = render(location, options)
    destination.write(data)
    return Report([*notes, f"Wrote {destination}"])


def _draw_stages(location: Location, options: dict[str, Any]) -> tuple[bytes, list[str]]:
    from edgeboxes.show.stages import draw_stages  # A report needs neither Numba nor Matplotlib.

    if options.get("annotations"):
        raise UsageError(f"--annotations applies to an output, but {location} is a file")
    parameters = resolve_parameters(options["preset"], **Parameters.select_keywords(options))
    image = load_image(location, working_pixels=parameters.get_working_pixels, exif=options["exif"])
    top = parse_integer(options["top"], "top")
    threshold = BoxFilter.parse(None, options.get("score_threshold"), False).score_threshold
    return draw_stages(image, parameters, top, options.get("box"), threshold), []


def _render_report(location: Location, options: dict[str, Any]) -> tuple[bytes, list[str]]:
    if options.get("box"):
        raise UsageError(f"--box applies to an image, but {location} is a directory")
    sample_size = parse_integer(options["sample"], "sample")
    dataset = Dataset([location], MAX_BOXES, score_threshold=options.get("score_threshold"))
    annotations = read_optional_annotations(
        options.get("annotations"), options.get("split"), [dataset]
    )
    cards, matched_by_name = sample_cards(dataset, annotations, sample_size, options["seed"])
    add_thumbnails(cards, dataset, StorageOptions.from_keywords("source", options))
    notes = []
    if matched_by_name:
        notes.append(f"Annotated images matched by file name alone: {matched_by_name:,}.")
    if missing := [card for card in cards if not card.thumbnail]:
        example = f"{redact_text(missing[0].image.key)}: {redact_text(missing[0].notes[-1])}"
        notes.append(
            f"{len(missing)} of {len(cards)} images show only their boxes. "
            + escape_control_characters(example)
        )
    return render_page(dataset, cards, matched_by_name).encode(), notes
