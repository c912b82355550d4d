"""Listing a prefix, many key ranges at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from edgeboxes.fs.errors import RetryableError
from edgeboxes.fs.location import FileInfo, KeyRange, format_version
from edgeboxes.utils.prefetch import DaemonThreadPool

LIST_CONCURRENCY = 16
PAGE_SIZE = 1000  # The maximum that S3 returns.


class Page(NamedTuple):
    files: list[FileInfo]  # Named relative to the prefix.
    continuation_token: str | None  # None on the last page.


def parse_page(xml: bytes, prefix: str) -> Page:
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise RetryableError(f"the response is not a listing: {error}") from None
    namespace, _, root_tag = root.tag.rpartition("}")
    if root_tag not in ("ListBucketResult", "ListObjectsV2Output", "ListObjectsV2Response"):
        raise RetryableError(f"the response is <{root_tag}>, not a listing")
    namespace += "}" if namespace else ""
    key_tag, size_tag, etag_tag = (namespace + tag for tag in ("Key", "Size", "ETag"))
    # botocore requests escaped names, since XML cannot represent every character.
    unescape = unquote_plus if root.findtext(namespace + "EncodingType") == "url" else str
    prefix_length = len(prefix)
    files = []
    for item in root.findall(namespace + "Contents"):
        size = item.findtext(size_tag, "0")
        name = unescape(item.findtext(key_tag, ""))[prefix_length:]
        files.append(FileInfo(name, int(size), format_version(size, item.findtext(etag_tag, ""))))
    for item in root.findall(namespace + "CommonPrefixes"):
        name = unescape(item.findtext(namespace + "Prefix", ""))[prefix_length:]
        files.append(FileInfo(name, 0, ""))
    if root.findtext(namespace + "IsTruncated") != "true":
        return Page(files, None)
    if not (token := root.findtext(namespace + "NextContinuationToken")):
        raise RetryableError("the listing is truncated and has no continuation token")
    return Page(files, token)


def list_in_parallel(
    list_page: Callable[..., Page],
    pending: deque[KeyRange],
    is_sorted: bool,
    max_keys: float = math.inf,
) -> Iterator[list[FileInfo]]:
    """Yield each object of the `pending` ranges once, splitting a range while a thread is idle.

    After `max_keys` keys no further request starts, and `pending` contains what is left.
    Ranges are split only if the server lists its keys in sorted order.
    """

    def fetch_page(key_range: KeyRange) -> Page:
        if key_range.after and not key_range.continuation_token:
            # Split points are guesses, so check cheaply whether the range contains any key.
            return list_page(None, StartAfter=key_range.after, MaxKeys=1)
        return list_page(key_range.continuation_token, MaxKeys=PAGE_SIZE)

    running: dict[Future[Page], KeyRange] = {}
    key_count = 0
    with DaemonThreadPool(LIST_CONCURRENCY) as pool:
        while running or (pending and key_count < max_keys):
            while pending and key_count < max_keys and len(running) < LIST_CONCURRENCY:
                key_range = pending.popleft()
                running[pool.submit(fetch_page, key_range)] = key_range
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                after, last, _ = running.pop(future)
                files, token = future.result()
                names = [info.name for info in files]
                if token and not (last and names and names[-1] >= last):
                    is_sorted = is_sorted and names == sorted(names)
                    idle_count = LIST_CONCURRENCY - len(running) - len(pending) - 1
                    can_split = is_sorted and idle_count > 0
                    splits = _guess_splits(names, after, last)[-idle_count:] if can_split else []
                    ends = [*splits, last]
                    pending.append(KeyRange(after, ends[0], token))
                    pending.extend(map(KeyRange, splits, ends[1:]))
                # This also drops the prefix's own marker, whose name is empty.
                files = [f for f in files if after < f.name and (not last or f.name <= last)]
                key_count += len(files)
                if files:
                    yield files


def _guess_splits(names: list[str], after: str, last: str) -> list[str]:
    """Ascending names beyond a page, at which the rest of its range can be split.

    A page's names share a prefix. Incrementing one character of that prefix skips many pages,
    whether the names are numbers, hashes or directories.
    """
    if len(names) < 2:
        return []
    common_length = len(list(takewhile(bool, map(str.__eq__, names[0], names[-1]))))
    splits = (
        names[-1][:index] + chr(ord(character) + 1)
        for index, character in enumerate(names[-1][: max(common_length - 1, 1)])
        if character.isascii() and character.isalnum()
    )
    return sorted(split for split in splits if after < split and (not last or split < last))
