"""WebDataset shards, and other tars of images. Members are read into memory, never extracted."""

import math
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from edgeboxes.annotations.names import IMAGE_SUFFIXES
from edgeboxes.errors import ImageError
from edgeboxes.fs import FileInfo, ObjectError, StorageError
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.compression import (
    DECOMPRESSION_ERRORS,
    SIGNATURE_BYTES,
    Decompressor,
    detect_decompressor,
)
from edgeboxes.sources.containers import ContainerSource, FileSplit, Member, PlannedSplit
from edgeboxes.sources.entries import TAR_SUFFIXES
from edgeboxes.sources.listing import FileSelection
from edgeboxes.sources.objects import read_within_limits
from edgeboxes.sources.paths import get_skip_reason, make_empty_source_error
from edgeboxes.sources.tar_members import BLOCK_SIZE, CorruptRange, ReadAheadBuffer, scan_members

# Splits depend only on a tar's size, so that every run computes the same ones without an index.
SPLITS_PER_TAR = 32
MIN_SPLIT_BYTES, MAX_SPLIT_BYTES = 2 << 20, 32 << 20
READ_AHEAD_BYTES = 8 << 20
SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class TarSource(ContainerSource):
    bytes_per_image: int = 100_000  # Only for estimates.
    suffixes = TAR_SUFFIXES

    @classmethod
    def open(
        cls, files: FileSelection, canaries: Canaries, mean_file_size: int, sample: FileInfo
    ) -> "TarSource":
        source = cls(files.root, canaries, files, mean_file_size)
        try:
            items = list(source.iter_members(FileSplit(sample, 0, SAMPLE_BYTES)))
        except (ImageError, ObjectError, StorageError):
            return source  # The task that reads it records the error.
        image_count = sum(isinstance(item, Member) for item in items)
        sampled_bytes = min(sample.size, SAMPLE_BYTES)
        if files.single_file and not image_count and sample.size == sampled_bytes:
            items = list(source.iter_members(FileSplit(sample)))  # It may be compressed.
            if not any(isinstance(item, Member) for item in items):
                raise make_empty_source_error(files.uri, Counter(map(str, items)))
        if not any(isinstance(item, Member) and isinstance(item.data, bytes) for item in items):
            return source
        return replace(source, bytes_per_image=sampled_bytes // max(image_count, 1) + 1)

    def describe(self) -> dict[str, str]:
        return {"kind": "tar", "uri": self.files.uri}

    def plan_splits(self, file: FileInfo) -> list[PlannedSplit]:
        splits = split_file(file)
        try:
            if len(splits) > 1 and self._detect_decompressor(file):
                splits = [FileSplit(file)]
        except ObjectError:
            splits = [FileSplit(file)]  # The task that reads it records the error.
        sizes = ((split.stop or file.size) - split.start for split in splits)
        return [
            PlannedSplit(split, round(size / self.bytes_per_image), file.version)
            for split, size in zip(splits, sizes, strict=True)
        ]

    def iter_members(self, split: FileSplit) -> Iterator[Member | str]:
        file, stop = split.file, split.stop or math.inf
        if split.start > 0 or not (decompress := self._detect_decompressor(file)):
            buffer = ReadAheadBuffer(partial(self._read_range, file), stop, READ_AHEAD_BYTES)
            yield from self._scan(split, buffer)
            return

        def read_decompressed(start: int, stop: int) -> bytes:
            stream.seek(start)
            return stream.read(stop - start)

        location = self.root / file.name
        try:
            stream = decompress(location.open(file, buffer=int(min(READ_AHEAD_BYTES, stop))))
            # With no read-ahead, the members that precede corrupt data are kept.
            yield from self._scan(split, ReadAheadBuffer(read_decompressed, stop, 0))
        except DECOMPRESSION_ERRORS as error:
            raise ImageError("corrupt", f"cannot decompress {split.name}: {error}") from None

    def _scan(self, split: FileSplit, buffer: ReadAheadBuffer) -> Iterator[Member | str]:
        for member in scan_members(buffer, split.start, split.stop or math.inf):
            if isinstance(member, CorruptRange):
                size = member.size or self.estimate_lost_bytes(split.file)
                error = ImageError("corrupt", f"{member.cause}: images may be lost")
                yield Member(f"#{member.offset}", member.offset, error, unread_bytes=size)
            elif not member.isdir():
                name = member.name.removeprefix("./")
                reason = get_skip_reason(name, member.size, IMAGE_SUFFIXES)
                yield reason or Member(name, member.offset_data, _read_member(buffer, member))

    def _detect_decompressor(self, file: FileInfo) -> Decompressor | None:
        return detect_decompressor(self._read_range(file, 0, SIGNATURE_BYTES))

    def _read_range(self, file: FileInfo, start: int, stop: int) -> bytes:
        if start >= file.size > 0:
            return b""
        return self.canaries.read_with_outage_check(
            self.root / file.name, lambda location: location.read(start, stop, version=file.version)
        )


def split_file(file: FileInfo) -> list[FileSplit]:
    """Return the byte ranges of an uncompressed tar."""
    size = file.size
    count = max(min(size // MIN_SPLIT_BYTES, SPLITS_PER_TAR), -(-size // MAX_SPLIT_BYTES))
    if count <= 1:
        return [FileSplit(file)]
    length = math.ceil(size / count / BLOCK_SIZE) * BLOCK_SIZE
    return [FileSplit(file, start, start + length) for start in range(0, size, length)]


def _read_member(buffer: ReadAheadBuffer, member: tarfile.TarInfo) -> bytes | ImageError:
    if not member.isfile() or member.issparse():
        return ImageError("unsupported", "a link or special file in a tar has no bytes of its own")
    data = read_within_limits(member.size, partial(buffer.read_at, member.offset_data))
    if isinstance(data, bytes) and len(data) < member.size:
        return ImageError("corrupt", "the tar ends in the middle of this image")
    return data
