"""Where a VOC dataset keeps its XML files, images and splits, and which image each XML describes.

The standard layout has `Annotations`, `JPEGImages` and `ImageSets/Main`. Labelling tools save XML
beside the images or under other directory names, so a part that is absent is searched for.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from posixpath import basename, commonpath, dirname, splitext

from edgeboxes.annotations.names import IMAGE_SUFFIXES, get_suffix
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location

XML_DIRECTORY, IMAGE_DIRECTORY, SPLIT_DIRECTORY = "Annotations", "JPEGImages", "ImageSets/Main"
_SIDECAR_SUFFIXES = (".xml", ".txt", ".json")
_IGNORED_NAME = re.compile(r"(^|/)(\.|__MACOSX/|@eaDir/)")
_SPLIT_FILE = re.compile(r"(^|/)imagesets/(main/)?[^/]+\.txt$", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(r"mask|segmentation|trimap", re.IGNORECASE)


@dataclass(frozen=True)
class VocLayout:
    directory: Location
    image_directory: str  # IMAGE_DIRECTORY, or "" if image names are relative to `directory`.
    image_versions: dict[str, str]
    xml_versions: dict[str, str]  # Names are relative to `directory`.
    xml_names: dict[str, str]  # By image id.
    split: str | None
    split_file: Location | None

    def find_image(self, image_id: str, read_file_name: Callable[[], str]) -> str:
        """Return the name of the image that an XML file describes, whether or not it exists.

        `read_file_name` returns the XML's <filename>. That costs a request and is often stale, so
        it is used only if the XML's own name leaves the image or its extension open.
        """
        stem, path = basename(image_id), self._get_xml_stem(image_id)
        namesakes = self._images_by_stem.get(stem, {})
        has_one_suffix = len(namesakes) == 1
        file_name = "" if has_one_suffix else basename(read_file_name().replace("\\", "/"))
        suffix = splitext(file_name)[1] if get_suffix(file_name) in IMAGE_SUFFIXES else ""
        candidates = self._images_by_path.get(path, [])
        if not candidates and not (self.image_directory and "/" in image_id):
            candidates = self._find_elsewhere(path, namesakes)
        if not namesakes and suffix and splitext(file_name)[0] not in self._xml_stem_counts:
            renamed = self._images_by_stem.get(splitext(file_name)[0], {}).get(suffix.lower(), [])
            candidates = [name for name in renamed if dirname(name) == dirname(path)] or renamed
        if not candidates:
            return image_id if get_suffix(stem) in IMAGE_SUFFIXES else image_id + (suffix or ".jpg")

        def rank(name: str) -> tuple[bool, ...]:
            is_mask = bool(_MASK_DIRECTORY.search(dirname(name)))
            return is_mask, get_suffix(name) != suffix.lower(), not name.endswith(".jpg")

        best, *others = sorted(sorted(candidates), key=rank)
        if others and rank(others[0]) == rank(best) and dirname(others[0]) != dirname(best):
            raise UsageError(
                f"{self.directory / self.xml_names[image_id]} may describe {best} or {others[0]}: "
                f"move the images beside their XML files, or to {IMAGE_DIRECTORY}"
            )
        return best

    def _get_xml_stem(self, image_id: str) -> str:
        """The XML's name without `.xml`, relative to the same base as image names."""
        return image_id if self.image_directory else splitext(self.xml_names[image_id])[0]

    def _find_elsewhere(self, path: str, namesakes: dict[str, list[str]]) -> list[str]:
        """The images with the stem of `path` in other directories that no other XML describes."""
        if self._xml_stem_counts[basename(path)] == 1:
            return [name for names in namesakes.values() for name in names]
        return [name for key in _iter_wildcards(path) for name in self._mirrored.get(key, [])]

    @cached_property
    def _xml_stem_counts(self) -> Counter[str]:
        return Counter(map(basename, self.xml_names))

    @cached_property
    def _images_by_path(self) -> dict[str, list[str]]:
        """By name with and without the extension, since some tools write `a.jpg.xml`."""
        images = defaultdict(list)
        for name in self.image_versions:
            for path in {name, splitext(name)[0]}:
                images[path].append(name)
        return images

    @cached_property
    def _images_by_stem(self) -> dict[str, dict[str, list[str]]]:
        """By base name as in `_images_by_path`, and then by suffix."""
        images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, names in self._images_by_path.items():
            for name in names:
                images[basename(path)][get_suffix(name)].append(name)
        return images

    @cached_property
    def _mirrored(self) -> dict[str, list[str]]:
        """Images with no XML beside them, by their path with one directory replaced by `*`."""
        xml_stems = {splitext(name)[0] for name in self.xml_versions}
        images: dict[str, list[str]] = defaultdict(list)
        for path, names in self._images_by_path.items():
            for key in () if path in xml_stems else _iter_wildcards(path):
                images[key] += names
        return images


def _iter_wildcards(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join([*parts[:i], "*", *parts[i + 1 :]]) for i in range(len(parts) - 1))


def read_layout(directory: Location, split: str | None) -> VocLayout:
    """List `directory`, and select the split file or the split's subdirectories."""

    @cache
    def list_files(subdirectory: str) -> dict[str, str]:
        files = (directory / subdirectory if subdirectory else directory).walk()
        return {file.name: file.version for file in files if not _IGNORED_NAME.search(file.name)}

    def select_files(subdirectory: str, suffix: str) -> dict[str, str]:
        prefix, files = subdirectory and subdirectory + "/", list_files(subdirectory)
        return {prefix + name: files[name] for name in files if name.lower().endswith(suffix)}

    standard_xml = select_files(XML_DIRECTORY, ".xml")
    split_files = list(select_files(SPLIT_DIRECTORY, ".txt"))
    images = {
        name: version
        for name, version in list_files(IMAGE_DIRECTORY).items()
        if not name.lower().endswith(_SIDECAR_SUFFIXES)
    }
    xml_versions = standard_xml or select_files("", ".xml")
    if not xml_versions and not split_files:
        if next(directory.list_children(), None) is None:
            raise UsageError(f"{directory} does not exist, or is empty")
        raise UsageError(
            f"{directory} is neither a COCO JSON file nor a VOC directory: "
            f"it contains no XML files and no {SPLIT_DIRECTORY}"
        )
    image_directory = IMAGE_DIRECTORY
    if not images:
        images = {n: v for n, v in list_files("").items() if get_suffix(n) in IMAGE_SUFFIXES}
        image_directory = "" if images else IMAGE_DIRECTORY

    split = split and split.removesuffix(".txt")
    if not split_files and (split or not standard_xml or not image_directory):
        text_files = select_files("", ".txt")
        split_files = [name for name in text_files if _SPLIT_FILE.search(name)] or [
            name for name in text_files if basename(name) == f"{split}.txt"
        ]
    split_file = None
    in_split = [name for name in xml_versions if split in name.split("/")[:-1]]
    if in_split and not split_files:
        xml_versions = {name: xml_versions[name] for name in in_split}
    elif split or split_files:
        split, split_name = _select_split_file(directory, split, split_files)
        split_file = directory / split_name

    base = XML_DIRECTORY if standard_xml else commonpath(list(map(dirname, xml_versions)) or [""])
    xml_names = {splitext(name.removeprefix(base + "/"))[0]: name for name in xml_versions}
    return VocLayout(directory, image_directory, images, xml_versions, xml_names, split, split_file)


def _select_split_file(directory: Location, split: str | None, files: list[str]) -> tuple[str, str]:
    """Return the split's name and its file."""
    splits = defaultdict(list)
    for name in sorted(files):
        relative_name = name.partition(SPLIT_DIRECTORY + "/")[2] or basename(name)
        splits[splitext(relative_name)[0]].append(name)
    if split is None and len(splits) == 1:
        (split,) = splits
    if split is None or split not in splits:
        # VOC has four more files for each class, such as dog_train, which would hide the main ones.
        main = [name for name in splits if name.partition("_")[2] not in splits]
        problem = "needs --split" if split is None else f"has no split {split!r}"
        raise UsageError(
            f"{directory} {problem}: {SPLIT_DIRECTORY} has {', '.join(main) or 'none'}"
        )
    first, *others = splits[split]
    if others:
        raise UsageError(f"{directory} has both {first} and {others[0]}: pass one subdirectory")
    return split, first
