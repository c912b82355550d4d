"""The frame in which each trainer's image loader returns an image that has an orientation tag."""

from collections.abc import Mapping
from typing import Any, Literal

from edgeboxes.errors import UsageError
from edgeboxes.image.orientation import (
    INVERSE_ORIENTATIONS,
    Frame,
    Size,
    find_frames,
    get_oriented_size,
)

# "annotations" is no loader: it selects the annotated frame, or else the run's.
Loader = Literal["opencv", "pillow", "detectron2", "any", "mixed", "annotations"]

# What each loader does with a tag, by the tag's location. There are several behaviours where the
# loader's versions differ. A tag in an unlisted location is always applied.
_APPLIED, _IGNORED, _APPLIED_TWICE = "applied", "ignored", "applied twice"
_EITHER = (_APPLIED, _IGNORED)
_BEHAVIORS: dict[str, dict[str, tuple[str, ...]]] = {
    # cv2.imread.
    "opencv": {"xmp": (_IGNORED,), "avif": (_IGNORED,)}
    | dict.fromkeys(("png", "webp", "tiff"), _EITHER),
    # Image.open without exif_transpose, which rotates only TIFF.
    "pillow": dict.fromkeys(("jpeg", "png", "webp", "avif", "xmp"), (_IGNORED,))
    | {"tiff xmp": _EITHER},
    # Image.open, followed by the tag that Pillow reports.
    "detectron2": {
        "xmp": _EITHER,
        "tiff": (_APPLIED, _APPLIED_TWICE),
        "tiff xmp": (*_EITHER, _APPLIED_TWICE),
    },
    # A dataset for any loader that applies a JPEG's tag.
    "any": dict.fromkeys(("png", "webp", "avif", "xmp"), _EITHER)
    | dict.fromkeys(("tiff", "tiff xmp"), (*_EITHER, _APPLIED_TWICE)),
    # MATLAB and several versions of OpenCV, none of which checks an image's size.
    "mixed": {"xmp": (_IGNORED,)} | dict.fromkeys(("jpeg", "png", "webp", "avif", "tiff"), ()),
}
# Rows of format version 1 do not record the image's file format.
_FORMAT_BY_SUFFIX = {"png": "png", "webp": "webp", "avif": "avif", "tif": "tiff", "tiff": "tiff"}


class FrameError(UsageError):
    """The trainer's frame cannot be determined. The message is a predicate for the image's key."""


def get_loader_frame(loader: Loader, row: Mapping[str, Any], annotated_size: Size | None) -> Frame:
    """The frame in which `loader` returns the image of an index row."""
    tag = row["exif_orientation"] or 1
    run_orientation = tag if row["exif_applied"] else 1
    stored_size = get_oriented_size((row["width"], row["height"]), run_orientation)
    kind = row.get("format") or _FORMAT_BY_SUFFIX.get(row["key"].rpartition(".")[2].lower(), "jpeg")
    cause = f"EXIF tag {tag} in a {kind.upper()} file"
    if tag == 1 and (tag := row.get("xmp_orientation") or 1) != 1:
        # Only Pillow treats XMP in a TIFF differently from XMP in other formats.
        kind = "tiff xmp" if kind == "tiff" and "tiff xmp" in _BEHAVIORS.get(loader, ()) else "xmp"
        cause = f"orientation {tag} in XMP only"

    if tag == 1 or loader == "annotations":
        orientations = [run_orientation, 1, tag]
        frames = find_frames(stored_size, orientations, annotated_size)[:1]
    else:
        # Two 90-degree rotations make orientation 3. Every other orientation is its own inverse.
        twice = 3 if tag in INVERSE_ORIENTATIONS else 1
        orientation_by_behavior = {_APPLIED: tag, _IGNORED: 1, _APPLIED_TWICE: twice}
        behaviors = _BEHAVIORS[loader].get(kind, (_APPLIED,))
        orientations = [orientation_by_behavior[behavior] for behavior in behaviors]
        frames = find_frames(stored_size, orientations, annotated_size)
        if not behaviors or len(set(frames)) > 1 or {f.orientation for f in frames} - {1, tag}:
            raise FrameError(
                f"is rotated ({cause}), which some loaders of this format apply and others "
                "ignore: save it upright, without the tag"
            )
    if annotated_size and not frames:
        loaded_size = get_oriented_size(stored_size, orientations[0])
        problem = "is {}×{}, but {}×{} in the annotations".format(*loaded_size, *annotated_size)
        if find_frames(stored_size, (1, tag), annotated_size):
            verb = "ignores" if orientations[0] == 1 else "applies"
            problem += f": the trainer {verb} its rotation ({cause}), unlike the annotations"
        raise FrameError(problem)
    return frames[0]
