"""From a location and options to the right kind of source, validated before any work starts."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

from edgeboxes.annotations.names import IMAGE_SUFFIXES, get_suffix
from edgeboxes.errors import ImageError, UsageError
from edgeboxes.fs import (
    FileInfo,
    Location,
    LocationLike,
    ObjectError,
    StorageOptions,
    parse_location,
)
from edgeboxes.options import SourceOptions, to_flag
from edgeboxes.sources.base import Source
from edgeboxes.sources.canaries import Canaries, sample_evenly
from edgeboxes.sources.coco import CocoSource
from edgeboxes.sources.entries import PARQUET_SUFFIXES, TAR_SUFFIXES
from edgeboxes.sources.list_parser import ListOptions
from edgeboxes.sources.listing import FileSelection
from edgeboxes.sources.lists import ListSource
from edgeboxes.sources.objects import DirectorySource
from edgeboxes.sources.parquet import IMAGE_COLUMNS, ParquetSource, find_image_columns, read_footer
from edgeboxes.sources.paths import classify_ignored_file, make_empty_source_error
from edgeboxes.sources.tar import TarSource
from edgeboxes.sources.voc import VocSource

# The kinds that consist of listed files. `folder` is the stored name of a directory of images.
_SUFFIXES_BY_KIND = {"folder": IMAGE_SUFFIXES, "tar": TAR_SUFFIXES, "parquet": PARQUET_SUFFIXES}
_LIST_SUFFIXES = ("", ".txt", ".text", ".lst", ".list", ".csv", ".tsv", ".tab")
_OPTIONS_BY_KIND = {
    "list": {"image_root", "column", "encoding", "header"},
    "coco": {"image_root"},
    "voc": {"split"},
    "parquet": {"column", "image_root"},
}
DETECTION_SAMPLE_SIZE = 1000


def open_source(
    source: LocationLike,
    storage_options: StorageOptions | None = None,
    exclude: Location | None = None,
    **keywords: Any,
) -> Source:
    """Open a source that has at least one readable file. Nothing below `exclude` is listed."""
    options, storage_options = SourceOptions(**keywords), storage_options or StorageOptions()
    location = parse_location(source, storage_options)
    files = FileSelection.from_location(location, exclude)
    kind = options.source_kind or _detect_kind(files, options)
    for name in SourceOptions.select_keywords(keywords):
        if name not in ("source_kind", *_OPTIONS_BY_KIND.get(kind, ())):
            raise UsageError(f"{to_flag(name)} does not apply to {location}, a {kind} source")

    image_root = None
    if options.image_root is not None:
        image_root = parse_location(options.image_root, storage_options)
    if kind in ("list", "coco") and not files.single_file:
        raise UsageError(f"{location} is not a file")
    if kind == "list":
        list_options = ListOptions(location, options.column, options.encoding, options.header)
        return ListSource.open(list_options, image_root, storage_options)
    if kind == "coco":
        return CocoSource.open(location, image_root, storage_options)
    if kind == "voc":
        return VocSource.open(location, options.split)

    skipped: Counter[str] = Counter()
    pages = files.iter_files(_SUFFIXES_BY_KIND[kind], skipped)
    if not (first_page := next(pages, None)):
        raise _make_no_files_error(files, kind, skipped)
    canaries = Canaries.select(chain([first_page], pages), lambda file: files.root / file.name)
    if kind == "folder":
        return DirectorySource(files.root, canaries, files)
    mean_size = max(sum(file.size for file in first_page) // len(first_page), 1)
    if kind == "tar":
        return TarSource.open(files, canaries, mean_size, min(first_page))
    if not (column := _select_image_column(files, first_page, options.column)):
        what = f"column {options.column!r} of" if options.column else "column of"
        raise UsageError(f"{files.uri} has no {what} image bytes")
    return ParquetSource(
        files.root, canaries, files, mean_size, column, image_root, storage_options
    )


def _detect_kind(files: FileSelection, options: SourceOptions) -> str:
    if not files.single_file:
        return "voc" if options.split else _detect_directory_kind(files)
    name = files.single_file.name
    suffix = get_suffix(name)
    if suffix in PARQUET_SUFFIXES:
        has_images = _select_image_column(files, [files.single_file], options.column)
        return "parquet" if has_images else "list"
    for kind, suffixes in (_SUFFIXES_BY_KIND | {"coco": {".json"}}).items():
        if suffix in suffixes:
            return kind
    if get_suffix(re.sub(r"(\.\w+)\.(gz|bz2|xz)$", r"\1", name)) in _LIST_SUFFIXES:
        return "list"
    raise UsageError(
        f"{files.uri} is not an image, a tar, Parquet, COCO JSON, or a list in text or CSV. "
        "Unpack or convert it, or give its kind with --source-kind"
    )


def _detect_directory_kind(files: FileSelection) -> str:
    """Return whether a directory contains images, tars or Parquet, from the first listed files."""
    files_by_kind: dict[str, list[FileInfo]] = {kind: [] for kind in _SUFFIXES_BY_KIND}
    no_suffix_count = 0
    for page in files.iter_listing():
        for file in (file for file in page if not classify_ignored_file(file.name)):
            suffix = get_suffix(file.name)
            no_suffix_count += not suffix
            for kind, suffixes in _SUFFIXES_BY_KIND.items():
                if suffix in suffixes:
                    files_by_kind[kind].append(file)
        if no_suffix_count + sum(map(len, files_by_kind.values())) >= DETECTION_SAMPLE_SIZE:
            break
    images, tars, tables = files_by_kind.values()
    # img2dataset writes a Parquet file without images beside each tar or directory.
    if tars and len(tars) >= len(images):
        kind = "tar"
    elif tables and len(tables) >= len(images):
        columns, error = _sample_image_columns(files, tables)
        if not columns and (images or not error):
            return "folder"
        kind = "parquet"
    else:
        return "folder"
    if images:
        raise UsageError(
            f"{files.uri} contains both {images[0].name} and {files_by_kind[kind][0].name}: "
            f"choose with --source-kind folder or --source-kind {kind}"
        )
    return kind


def _sample_image_columns(
    files: FileSelection, tables: list[FileInfo]
) -> tuple[list[str], Exception | None]:
    """Return the image columns of a sample of `tables`, and an error if none of it is readable."""
    sample, errors = sample_evenly(sorted(tables)), []
    canaries = Canaries.select([sample], lambda file: files.root / file.name)
    for file in sample:
        try:
            if columns := find_image_columns(read_footer(files.root / file.name, file, canaries)):
                return columns, None
        except (ImageError, ObjectError) as error:
            errors.append(error)
    return [], errors[0] if len(errors) == len(sample) else None


def _select_image_column(
    files: FileSelection, tables: list[FileInfo], requested: str | None
) -> str | None:
    columns, error = _sample_image_columns(files, tables)
    if error:
        raise UsageError(str(error))
    if requested:
        return requested if requested in columns else None
    columns = [name for name in columns if name.lower() in IMAGE_COLUMNS] or columns
    if len(columns) > 1:
        raise UsageError(
            f"{files.uri} may have images in {' or '.join(columns)}: choose with --column"
        )
    return columns[0] if columns else None


def _make_no_files_error(files: FileSelection, kind: str, skipped: Counter[str]) -> UsageError:
    noun = {"folder": "images", "tar": "tars", "parquet": "Parquet files"}[kind]
    if skipped or (files.root.is_local and not files.pattern and Path(files.root.path).is_dir()):
        return make_empty_source_error(files.uri, skipped, noun)
    if files.pattern:
        return UsageError(f"nothing matches {files.uri}")
    return UsageError(f"{files.uri} does not exist{'' if files.root.is_local else ', or is empty'}")
