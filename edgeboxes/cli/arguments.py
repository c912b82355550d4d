"""Each command's arguments, named like the keywords of its Python function."""

from argparse import ArgumentParser, _ActionsContainer
from collections.abc import Collection
from dataclasses import fields

from edgeboxes.exporting.formats import FORMATS
from edgeboxes.fs import StorageOptions
from edgeboxes.options import EXIF_MODES, Options, RunOptions, SourceOptions, to_flag
from edgeboxes.parameters import COMMON_PARAMETERS, PRESETS, Parameters

_OUTPUT_HELP = "a directory or s3:// prefix"
_SPLIT_HELP = "a VOC directory's split, such as trainval"


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE OUTPUT [options]"
    parser.add_argument("source", metavar="SOURCE", help="the images: a path or s3:// address")
    parser.add_argument("output", metavar="OUTPUT", help=f"{_OUTPUT_HELP} for the result")
    json_help = "print the summary as one JSON object, also on exit status 3"
    parser.add_argument("--json", dest="as_json", action="store_true", help=json_help)
    _add_common_parameters(parser)
    _add_options(parser.add_argument_group("job"), RunOptions)
    _add_options(parser.add_argument_group("source"), SourceOptions)
    _add_storage_options(parser, "source", "output")
    _add_tuning_parameters(parser)


def add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help=_OUTPUT_HELP)
    _add_storage_options(parser, "output")


def add_status_arguments(parser: ArgumentParser) -> None:
    add_output_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", dest="as_json", action="store_true", help="print one JSON object")
    add("--failures", action="store_true", help="print each failed image as a line of JSON")


def add_export_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("outputs", nargs="+", metavar="OUTPUT", help="finished outputs, read as one dataset")
    add("file", metavar="FILE", help="a path or s3:// address; a directory for yolo, detreg, crops")
    add("--format", required=True, choices=list(FORMATS))
    add(
        "--annotations",
        metavar="PATH",
        help="the trainer's COCO JSON or VOC directory, for the ids",
    )
    add("--split", metavar="NAME", help=_SPLIT_HELP)
    add("--max-boxes", metavar="N", help="maximum number of boxes per image")
    _add_score_threshold(parser)
    add("--partial", action="store_true", help="accept a --limit output; skip unexportable images")
    add(
        "--image-folder",
        metavar="NAME",
        help="for mmdet, the name of the trainer's image directory",
    )
    _add_storage_options(parser, "output", "source", "destination")


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    outputs_help = (
        "partitions, or outputs with no image in common, are read as one dataset; "
        "others appear side by side"
    )
    add("outputs", nargs="+", metavar="OUTPUT", help=outputs_help)
    add("annotations", metavar="ANNOTATIONS", help="a COCO JSON or a VOC directory")
    add("--split", metavar="NAME", help=_SPLIT_HELP)
    add("--max-boxes", metavar="N", help="boxes per image to evaluate (default: all)")
    _add_score_threshold(parser)
    add("--json", dest="as_json", action="store_true", help="print JSON instead of the table")
    add("--plot", metavar="FILE", help="write a PNG, SVG or PDF")
    _add_storage_options(parser, "output")


def add_show_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", metavar="IMAGE_OR_OUTPUT")
    add("file", nargs="?", metavar="FILE", help="default: NAME-stages.png or NAME-report.html")
    _add_score_threshold(parser)
    add = parser.add_argument_group("for an image").add_argument
    add("--top", default=10, metavar="N", help="boxes to draw (default: 10)")
    corners = "X0", "Y0", "X1", "Y1"
    add("--box", type=float, nargs=4, metavar=corners, help="box to explain (default: best)")
    add("--exif", choices=EXIF_MODES, default="apply")
    add = parser.add_argument_group("for an output").add_argument
    add("--annotations", metavar="PATH", help="mark found and missed objects")
    add("--split", metavar="NAME", help=_SPLIT_HELP)
    add("--sample", default=24, metavar="N", help="images to show (default: 24)")
    add("--seed", type=int, default=0, metavar="N", help="seed of the sample")
    _add_common_parameters(parser)
    _add_storage_options(parser, "source", "output")
    _add_tuning_parameters(parser)


def _add_score_threshold(parser: ArgumentParser) -> None:
    help_text = "keep only boxes with at least this score, from 0 to 1"
    parser.add_argument("--score-threshold", type=float, metavar="SCORE", help=help_text)


def _add_common_parameters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("proposals", "Each option overrides the preset's value.")
    help_text = "default and fast give 1,000 boxes, and objects up to 30 distinct objects"
    group.add_argument("--preset", choices=list(PRESETS), default="default", help=help_text)
    _add_options(group, PRESETS["default"], COMMON_PARAMETERS)


def _add_tuning_parameters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("tuning", "Rarely needed. docs/method.md explains them.")
    _add_options(group, PRESETS["default"], set(Parameters.get_keywords()) - set(COMMON_PARAMETERS))


def _add_storage_options(parser: ArgumentParser, *roles: str) -> None:
    for role in roles:
        _add_options(parser.add_argument_group(f"{role} on S3"), StorageOptions, prefix=f"{role}_")


def _add_options(
    group: _ActionsContainer,
    defaults: Options | type[Options],
    only: Collection[str] = (),
    prefix: str = "",
) -> None:
    for spec in fields(defaults):
        if spec.metadata and (not only or spec.name in only):
            arguments, default = spec.metadata["arguments"], getattr(defaults, spec.name)
            help_text = arguments["help"].replace("%", "%%")
            help_text += "" if default is None or default is False else f" (default: {default})"
            group.add_argument(to_flag(prefix + spec.name), **arguments | {"help": help_text})
