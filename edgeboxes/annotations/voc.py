"""The images of a VOC directory, in the order of a split file."""

import json
import re
from collections import Counter
from posixpath import basename, splitext

from edgeboxes.annotations.records import AnnotatedImage, Annotations, check_unique_ids
from edgeboxes.annotations.voc_layout import IMAGE_DIRECTORY, VocLayout, read_layout
from edgeboxes.annotations.voc_xml import OtherXmlError, read_xml
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location, ObjectError, StorageError
from edgeboxes.utils.prefetch import prefetch_map

# VOC has an XML file per image, so concurrent requests hide an object store's latency.
_XML_CONCURRENCY = 16
_MAX_LINE_LENGTH = 1024
_COLUMN_END = re.compile(r'[\s,;|"]|$')
_FILE_NAME = re.compile(rf"([^\t]*?)\.[A-Za-z]{{3,4}}(?={_COLUMN_END.pattern})")
_LAST_NUMBER = re.compile(r"[\s,;|]+-?\d+$")

# An image's id, and its file name unless the layout must find that from the XML file.
_ImageReference = tuple[str, str | None]


def read_voc(directory: Location, split: str | None = None, *, objects: bool = True) -> Annotations:
    """Read the images of a split. Those with no XML file, as in a test set, have no size."""
    layout = read_layout(directory, split)

    def add_xml_content(image: AnnotatedImage) -> AnnotatedImage:
        if not image.xml_name:
            return image
        record = read_xml(directory / image.xml_name, objects)
        return image._replace(size=record.size, objects=record.objects)

    images = list_images(layout)
    if directory.is_local:
        images = list(map(add_xml_content, images))
    else:
        images = list(prefetch_map(add_xml_content, images, depth=_XML_CONCURRENCY))
    return Annotations(directory, "voc", images, [], layout.split)


def list_images(layout: VocLayout) -> list[AnnotatedImage]:
    """Return each image's id and names, reading only the XML files whose image is in doubt."""

    def resolve_image(reference: _ImageReference) -> AnnotatedImage | None:
        image_id, file_name = reference
        xml_name = layout.xml_names.get(image_id) or layout.xml_names.get(file_name or "")
        try:
            file_name = file_name or layout.find_image(image_id, lambda: read_file_name(image_id))
        except OtherXmlError:  # A tool's project file among the annotations.
            if not layout.split_file:
                return None
            file_name = layout.find_image(image_id, str)
        return AnnotatedImage(image_id, file_name, None, None, xml_name)

    def read_file_name(image_id: str) -> str:
        try:
            location = layout.directory / layout.xml_names[image_id]
            return read_xml(location.with_short_retries()).file_name
        except OtherXmlError:
            raise
        except (UsageError, ObjectError, StorageError):
            return ""  # The error recurs, and is reported, when the size is read.

    references: list[_ImageReference]
    if layout.split_file:
        references = _read_split(layout.split_file, _index_spellings(layout))
    else:
        references = [(image_id, None) for image_id in sorted(layout.xml_names)]
    resolved = (
        map(resolve_image, references)
        if layout.directory.is_local
        else prefetch_map(resolve_image, references, depth=_XML_CONCURRENCY)
    )
    images = [image for image in resolved if image]
    # XML files copied from a template all have its <filename>, which then identifies none of them.
    claim_counts = Counter(image.file_name for image in images)
    return [
        image._replace(file_name=layout.find_image(str(image.id), str))
        if claim_counts[image.file_name] > 1 and image.id in layout.xml_names
        else image
        for image in images
    ]


def _index_spellings(layout: VocLayout) -> dict[str, _ImageReference]:
    """Map every way in which a split file may name an image. Later assignments take precedence."""
    spellings: dict[str, _ImageReference] = {}
    # Of two images with one stem and no XML file, the .jpg wins, as in trainers.
    for name in sorted(layout.image_versions, key=lambda name: (name.endswith(".jpg"), name)):
        stem = splitext(name if layout.image_directory else basename(name))[0]
        spellings[stem] = (stem, name)
    stem_counts = Counter(map(basename, layout.xml_names))
    for image_id in layout.xml_names:
        if not layout.image_directory and stem_counts[basename(image_id)] == 1:
            spellings[basename(image_id)] = (image_id, None)
    spellings |= {image_id: (image_id, None) for image_id in layout.xml_names}
    if layout.image_directory:
        spellings |= {n: (splitext(n)[0], n) for n in layout.image_versions if splitext(n)[1]}
    return spellings


def _read_split(location: Location, spellings: dict[str, _ImageReference]) -> list[_ImageReference]:
    data = location.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{location} is not UTF-8 text: {error}") from None
    if "\0" in text:
        raise UsageError(f"{location} contains NUL bytes, so it is corrupt or not text")
    lines = [line.strip()[:_MAX_LINE_LENGTH].replace("\\", "/") for line in text.splitlines()]
    references = [
        spellings.get(line) or _parse_split_line(line, spellings)
        for line in lines
        if line in spellings or (line.strip(",;|") and not line.startswith("#"))
    ]
    check_unique_ids(location, (image_id for image_id, _ in references))
    return references


def _parse_split_line(line: str, spellings: dict[str, _ImageReference]) -> _ImageReference:
    """Return the image in a line's first column, which may be a path and may contain spaces."""
    line = line.split(IMAGE_DIRECTORY + "/", 1)[-1].lstrip('"').removeprefix("./")
    prefixes = [line[: end.start()] for end in _COLUMN_END.finditer(line)][::-1]  # Longest first.
    if with_extension := _FILE_NAME.match(line):
        name, stem = with_extension[0], with_extension[1]
        if "/" not in stem:  # Then `a copy.jpg` is one name, and not the image `a` with a column.
            prefixes = [prefix for prefix in prefixes if not stem.startswith(prefix + " ")]
        prefixes = [name, stem, *prefixes, basename(name), basename(stem)]
    else:
        stem = _LAST_NUMBER.sub("", line)
        name = f"{stem}.jpg"
        prefixes = [prefix for prefix in prefixes if not stem.startswith(prefix + " (")]
    return next((spellings[prefix] for prefix in prefixes if prefix in spellings), (stem, name))
