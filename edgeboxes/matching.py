"""Matching a dataset's rows to annotated images."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow.compute as pc

from edgeboxes.annotations import Annotations, read_annotations, redact_name
from edgeboxes.errors import UsageError
from edgeboxes.fs import LocationLike
from edgeboxes.sources.entries import split_container_key
from edgeboxes.store.reader import Dataset

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation|set|data)?(?![a-z])")


class Matches(NamedTuple):
    # One item per annotated image, None if it is unmatched. Several ids can share one row.
    keys: list[str | None]
    row_indexes: list[int | None]
    by_path: int
    by_name: int  # Matches that neither a directory nor an id confirms.
    # By index of an unmatched image: why the row with the same file name is a different image.
    conflicts: dict[int, str]


class _Candidate(NamedTuple):
    """A row whose file name occurs in the annotations."""

    row_index: int
    key: str
    label: str  # Identifies the row in messages.
    path: str  # The key, normalized.
    full_path: str
    image_ids: tuple[str, ...]  # Empty if the row has none that compare with the annotations'.


def read_optional_annotations(
    location: LocationLike | None,
    split: str | None,
    datasets: Sequence[Dataset],
    *,
    objects: bool = True,
) -> Annotations | None:
    """Read the annotations that will be matched with `datasets`, if `location` is given."""
    if location is None and split is not None:
        raise UsageError("--split requires --annotations, the VOC directory that contains it")
    if location is None:
        return None
    annotations = read_annotations(location, split, objects=objects)
    has_redacted_names = any(image.secret_url for image in annotations.images)
    if has_redacted_names and any(map(_has_query_in_file_name, datasets)):
        return read_annotations(location, split, objects=objects, literal_names=True)
    return annotations


def _has_query_in_file_name(dataset: Dataset) -> bool:
    """Whether a stored file has a name such as `a.jpg?w=1`, as wget saves it."""
    return any(
        pc.any(pc.match_substring(index["key"], "?")).as_py()
        and not _has_web_root(dataset.manifests[index["output_index"][0].as_py()].settings.source)
        for index in dataset.iter_index(["key"])
    )


def _has_web_root(source: Mapping[str, str]) -> bool:
    return source.get("image_root", "").startswith(("http://", "https://"))


def check_any_match(matches: Matches, annotations: Annotations, dataset: Dataset) -> None:
    if any(matches.keys):
        return
    if matches.conflicts:
        image_index, conflict = next(iter(matches.conflicts.items()))
        reason = f"they list {annotations.images[image_index].file_name}, but {conflict}"
    else:
        indexes = (index for index in dataset.iter_index(["key"]) if len(index))
        keys = [redact_name(index["key"][0].as_py()) for index in islice(indexes, 1)]
        names = [image.file_name for image in annotations.images[:1]]
        reason = f"its keys look like {keys}, and their file names look like {names}"
    raise UsageError(f"no image of {dataset.name} is in the annotations: {reason}")


def match_images(annotations: Annotations, dataset: Dataset) -> Matches:
    """Match by path, with memory proportional to the annotations. Raises on an ambiguous match.

    Keys and file names are often relative to different directories, so two paths match when one
    is a suffix of the other. Paths or ids that conflict never match.
    """
    images = annotations.images
    paths = [_normalize_path(image.file_name) for image in images]
    ids_by_path = defaultdict(set)
    for path, image in zip(paths, images, strict=True):
        ids_by_path[path].add(str(image.id).lstrip("0"))

    rows_by_name, rows_by_path, rows_by_suffix, rows_by_member = (
        defaultdict[str, list[_Candidate]](list) for _ in range(4)
    )
    for row in _iter_candidates(dataset, annotations, set(map(posixpath.basename, paths))):
        rows_by_name[posixpath.basename(row.path)].append(row)
        rows_by_path[row.path].append(row)
        rows_by_member[_get_member_path(row.path)].append(row)
        for suffix in _iter_path_suffixes(_normalize_path(row.full_path)):
            if suffix.removeprefix("JPEGImages/") in ids_by_path or suffix in ids_by_path:
                rows_by_suffix[suffix].append(row)

    matched: dict[int, _Candidate] = {}

    def has_id_conflict(row: _Candidate, path: str) -> bool:
        row_ids = {image_id.lstrip("0") for image_id in row.image_ids}
        return bool(row_ids) and row_ids.isdisjoint(ids_by_path[path])

    def assign_matches(find_rows: Callable[[str], list[_Candidate]]) -> set[int]:
        """Give each unmatched image the one unmatched row for its path. Return those images."""
        used_rows = {row.row_index for row in matched.values()}
        previous = set(matched)
        first_image_by_row: dict[int, int] = {}
        for image_index, path in enumerate(paths):
            rows = [] if image_index in previous else find_rows(path)
            rows = [
                r for r in rows if r.row_index not in used_rows and not has_id_conflict(r, path)
            ]
            if not rows:
                continue
            name = images[image_index].file_name
            if len(rows) > 1:
                raise UsageError(
                    f"ambiguous match: the annotations' {name} could be the output's "
                    f"{rows[0].label} or {rows[1].label}"
                )
            first_image = first_image_by_row.setdefault(rows[0].row_index, image_index)
            if paths[first_image] != path:
                raise UsageError(
                    f"ambiguous match: the output's {rows[0].label} could be the annotations' "
                    f"{images[first_image].file_name} or {name}"
                )
            matched[image_index] = rows[0]
        return matched.keys() - previous

    def find_rows_with_shorter_key(path: str) -> list[_Candidate]:
        table = rows_by_path if split_container_key(path) else rows_by_member
        rows = next(filter(None, map(table.get, _iter_path_suffixes(path))), [])
        return [row for row in rows if not _is_other_split(path, row.full_path)]

    if annotations.kind == "voc":
        assign_matches(lambda path: rows_by_suffix.get(f"JPEGImages/{path}", []))
    assign_matches(lambda path: rows_by_path.get(path, []))
    by_suffix = assign_matches(lambda path: rows_by_suffix.get(path, []))
    by_name = {index for index in by_suffix if "/" not in paths[index]}

    # The remaining paths name other parent directories than the run read. Those may have been
    # renamed, unless other paths do name the run's directories, or they name another split.
    if not any(len(paths[index]) > len(matched[index].path) for index in by_suffix):
        by_shorter_key = assign_matches(find_rows_with_shorter_key)
        by_name |= {i for i in by_shorter_key if "/" not in _get_member_path(matched[i].path)}

    conflicts = {}
    for image_index, path in enumerate(paths):
        if image_index not in matched and (rows := rows_by_name.get(posixpath.basename(path))):
            row = rows_by_path.get(path, rows)[0]
            conflicts[image_index] = (
                f"{row.label} has the id {row.image_ids[0]} in the output, "
                f"not {images[image_index].id}"
                if has_id_conflict(row, path)
                else f"{row.full_path} is in another directory"
            )
    unconfirmed_count = sum(not matched[index].image_ids for index in by_name)
    results = [matched.get(index) for index in range(len(paths))]
    return Matches(
        keys=[row.key if row else None for row in results],
        row_indexes=[row.row_index if row else None for row in results],
        by_path=len(matched) - unconfirmed_count,
        by_name=unconfirmed_count,
        conflicts=conflicts,
    )


def _iter_candidates(
    dataset: Dataset, annotations: Annotations, file_names: Collection[str]
) -> Iterator[_Candidate]:
    redacted_names = {i.secret_url: i.file_name for i in annotations.images if i.secret_url}
    for index in filter(len, dataset.iter_index(["key", "image_id", "other_image_ids"])):
        output_index = index["output_index"][0].as_py()
        output = dataset.outputs[output_index]
        source = dataset.manifests[output_index].settings.source
        # VOC's ids are file stems, which are unrelated to the ids of a COCO file.
        are_ids_comparable = (source["kind"] == "voc") == (annotations.kind == "voc")
        names = index["key"].to_pylist()
        if _has_web_root(source):  # Format version 2 kept the query of a relative URL in its key.
            names = [redacted_names.get(name) or redact_name(name) for name in names]
        offsets = [
            offset
            for offset, name in enumerate(names)
            if unicodedata.normalize("NFC", name.rstrip("/").rpartition("/")[2]) in file_names
        ]
        rows = index.take(offsets).to_pylist() if offsets else []
        for offset, row in zip(offsets, rows, strict=True):
            name, has_ids = names[offset], are_ids_comparable and row["image_id"] is not None
            yield _Candidate(
                row["row_index"],
                row["key"],
                label=f"{name} in {output}" if len(dataset.outputs) > 1 else name,
                path=_normalize_path(name),
                full_path=get_full_path(name, source),
                image_ids=(row["image_id"], *(row["other_image_ids"] or ())) if has_ids else (),
            )


def get_full_path(key: str, source: Mapping[str, str]) -> str:
    """Return the path or URL from which a run on `source` read the image."""
    if key.startswith("/") or "://" in key:
        return key
    root = source.get("image_root", source["uri"]).rstrip("/")
    if source["kind"] == "voc" and "image_root" not in source:
        return f"{root}/JPEGImages/{key}"
    # The source can be a pattern such as `photos/*.jpg`, or the one file that begins the key.
    if "*" in root or "{" in root:
        root = re.sub(r"/[^/]*[*{].*", "", root)
    elif "." in (first_part := key.partition("/")[0]):
        root = root.removesuffix(f"/{first_part}")
    return f"{root}/{key}"


def is_in_container(path: str) -> bool:
    """Whether the parent of `path` is a tar or Parquet file."""
    member = _get_member_path(path)
    return member != path and "/" not in member


def _get_member_path(path: str) -> str:
    """Return the path within its tar or Parquet file, or `path` if it is in neither."""
    return parts[1] if (parts := split_container_key(path)) else path


def _normalize_path(path: str) -> str:
    # macOS stores file names in NFD, and annotation tools write NFC.
    parts = unicodedata.normalize("NFC", path).split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def _iter_path_suffixes(path: str) -> Iterator[str]:
    """`a/b/c` yields `a/b/c`, `b/c` and `c`."""
    while path:
        yield path
        path = path.partition("/")[2]


def _is_other_split(annotated_path: str, full_path: str) -> bool:
    """Whether the innermost directories that name a split, such as `train2017`, differ in it."""
    directories = full_path.split("/")[-annotated_path.count("/") - 3 : -1]
    run_splits = _SPLIT_NAME.findall("/".join(directories).lower())
    annotated_splits = _SPLIT_NAME.findall(posixpath.dirname(annotated_path).lower())
    return bool(run_splits and annotated_splits) and run_splits[-1] != annotated_splits[-1]
