"""Images that are decimal numbers, so that a test of planning decodes and searches nothing."""

import numpy as np

from edgeboxes.errors import ImageError
from edgeboxes.job.execution.proposer import make_failed_row
from edgeboxes.store.writer import Row
from tests.support.datasets import write_files
from tests.support.jobs import read_rows


def create_fake_proposer(parameters, exif, timeout):
    """For `cli.create_proposer`. An image's one box encodes its number and `max_boxes`."""

    def propose(image):
        if isinstance(image.data, ImageError):
            return make_failed_row(image, image.data.kind, str(image.data))
        if not image.data.strip().isdigit():
            return make_failed_row(image, "corrupt", "not a number")
        box = np.array([[0, 0, int(image.data), parameters.max_boxes]])
        return Row(image.key, 9, 9, box, np.ones(1))

    return propose


def write_fake_images(root, numbers, prefix=""):
    """Write `PREFIX0007.jpg` for 7 and so on, and return the numbers by key."""
    images = {f"{prefix}{number:04}.jpg": number for number in numbers}
    write_files(root, {key: b"%d" % number for key, number in images.items()})
    return images


def read_numbers(output):
    """Return each row's number by key, or None for a failed row."""
    rows = read_rows(output)
    numbers = {row["key"]: row["boxes"] and row["boxes"][0][2] for row in rows}
    assert len(numbers) == len(rows)
    return numbers
