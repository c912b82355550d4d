"""Any remote storage, through its fsspec file system. S3, HTTP and the Hub subclass this."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import fsspec
from fsspec.core import strip_protocol

from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs.errors import (
    ObjectNotFoundError,
    PermanentStorageError,
    RetryableError,
    check_size,
    extract_http_error,
    make_not_found_error,
)
from edgeboxes.fs.location import (
    Blob,
    DirectoryFilter,
    FileInfo,
    Location,
    format_version,
    parse_version_size,
)
from edgeboxes.fs.options import StorageOptions, get_fsspec_config
from edgeboxes.fs.redaction import redact_secrets, select_secrets
from edgeboxes.fs.retry import call_with_retries, get_host_state
from edgeboxes.fs.urls import AZURE_SCHEMES, Url
from edgeboxes.utils.prefetch import prefetch_map

T = TypeVar("T")

# Each file system has its own field names. The first that is present serves as the ETag.
ETAG_FIELDS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "modify", "created")
DELETE_CONCURRENCY = 16


@dataclass(unsafe_hash=True)
class Remote:
    """The state that the locations of one bucket or host share."""

    base_url: str  # The prefix that turns a file system path into a URI.
    options: StorageOptions
    # Results of earlier requests. Workers inherit them through the pickle.
    has_responded: bool = field(default=False, compare=False)
    is_signed: bool = field(default=False, compare=False)
    if_match_format: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class RemoteLocation(Location):
    remote: Remote
    origin: Url = field(repr=False, compare=False)  # The URL as given, with its secrets.
    has_short_retries: bool = field(default=False, compare=False)
    # About 2 seconds of back-off. An object store's 5xx is nearly always transient.
    short_retry_attempts: ClassVar[int] = 7

    @classmethod
    def from_url(cls, url: Url, options: StorageOptions) -> Self:
        uri = url.redacted.rstrip("/")
        try:
            path = strip_protocol(uri).rstrip("/")
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {url.scheme}:// URLs: {error}") from None
        base_url = uri.removesuffix(path) if uri.endswith(path) else f"{url.scheme}://"
        return cls(path, Remote(base_url, options), url)

    @property
    def uri(self) -> str:
        return self.remote.base_url + self.path

    def with_short_retries(self) -> Self:
        return replace(self, has_short_retries=True)

    def copy_connection_state(self, others: Iterable[Location]) -> Self:
        for other in others:
            if isinstance(other, RemoteLocation) and self._has_same_server(other):
                self.remote.has_responded |= other.remote.has_responded
                self.remote.is_signed |= other.remote.is_signed
        return self

    def _has_same_server(self, other: "RemoteLocation") -> bool:
        return other.remote == self.remote

    def _get_file_system(self) -> Any:
        scheme, userinfo, host, path, query = self.origin
        options: dict[str, Any] = {"use_listings_cache": False}
        if scheme in AZURE_SCHEMES and "sig=" in query:
            options["sas_token"] = query  # adlfs does not read it from the URL.
        # fsspec caches instances by process and thread.
        return fsspec.url_to_fs(f"{scheme}://{userinfo}{host}{path}", **options)[0]

    def _request(self, action: str, send: Callable[[], T]) -> T:
        """Call `send` with retries. `action` is read, list, write or delete."""
        remote = self.remote
        # Each line of a list has its own `Remote`, but equal ones share this state.
        host = get_host_state(remote)
        host.has_responded |= remote.has_responded

        def attempt() -> T:
            try:
                result = send()
            except (EdgeBoxesError, RetryableError):
                raise
            except Exception as error:  # Each library has its own exception classes.
                if http_error := extract_http_error(error):
                    remote.has_responded = host.has_responded = True
                    http_error.message = self._redact(http_error.message)
                    hint = self._get_denial_hint()
                    raise http_error.to_storage_error(action, self.uri, hint) from None
                cause = self._redact(_describe_error(error))
                if self._is_permanent(error):
                    raise PermanentStorageError(f"cannot {action} {self}: {cause}") from None
                raise RetryableError(cause) from None
            remote.has_responded = True
            return result

        max_attempts = self.short_retry_attempts if self.has_short_retries else None
        retry_timeout = remote.options.retry_timeout
        return call_with_retries(attempt, f"{action} {self}", host, retry_timeout, max_attempts)

    def _is_permanent(self, error: Exception) -> bool:
        """Whether an error that came without a response would recur on every attempt."""
        return isinstance(error, NotImplementedError | ImportError | TypeError | ValueError)

    def _get_denial_hint(self) -> str:
        return ""

    def _redact(self, text: str) -> str:
        config_secrets = select_secrets(get_fsspec_config(self.origin.scheme))
        return redact_secrets(text, (*self.origin.secrets, *config_secrets))

    def stat(self) -> FileInfo:
        info = _to_file_info(self.name, self._request("read", self._get_details))
        if info.name.endswith("/"):
            raise make_not_found_error(self.uri)
        return info

    def _get_details(self) -> dict[str, Any]:
        return self._get_file_system().info(self.path)

    def get(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        limit: int | None = None,
        listed_version: str = "",
    ) -> Blob:
        if stop is None or start < stop:
            blob = self._fetch(start, stop, limit, listed_version)
            if blob is not None:
                return blob
        return Blob(b"", *self.stat()[1:])

    def _fetch(
        self, start: int, stop: int | None, limit: int | None, listed_version: str = ""
    ) -> Blob | None:
        """Like `get`, but None if the range starts beyond the end."""
        listed_size = parse_version_size(listed_version)
        size, version = self.stat()[1:] if listed_size is None else (listed_size, listed_version)
        check_size(size, limit)
        first, end, _ = slice(start, stop).indices(size)
        byte_range = {"start": first, "end": end} if start or stop else {}
        if byte_range and first >= end:
            return None
        data = bytes(
            self._request("read", lambda: self._get_file_system().cat_file(self.path, **byte_range))
        )
        if listed_size is not None and len(data) != end - first:  # Replaced since the listing.
            return self._fetch(start, stop, limit)
        is_range_ignored = byte_range and len(data) == size
        return Blob(data[first:end] if is_range_ignored else data, size, version)

    def list_children(self) -> Iterator[FileInfo]:
        try:
            entries = self._request("list", self._list_entries)
        except ObjectNotFoundError:
            return
        for details in entries:
            if name := details["name"].strip("/")[len(self.path.strip("/")) :].lstrip("/"):
                yield _to_file_info(name, details)

    def _list_entries(self) -> list[dict[str, Any]]:
        return self._get_file_system().ls(self.path, detail=True)

    def list_pages(self, directory_filter: DirectoryFilter = bool) -> Iterator[list[FileInfo]]:
        # `find` would keep the whole tree in memory, and skips directories that it fails to list.
        prefixes = [""]
        while prefixes:
            prefix, page = prefixes.pop(), []
            for info in (self / prefix.rstrip("/") if prefix else self).list_children():
                name = prefix + info.name
                if name.endswith("/") and directory_filter(name[:-1]):
                    prefixes.append(name)
                else:
                    page.append(info._replace(name=name))
            yield page

    def write(self, data: bytes) -> None:
        """As atomic as the file system's `pipe_file`."""
        self._write_with(lambda file_system: file_system.pipe_file(self.path, bytes(data)))

    def upload_file(self, path: Path) -> None:
        self._write_with(lambda file_system: file_system.put_file(str(path), self.path))

    def _write_with(self, write: Callable[[Any], None]) -> None:
        def send() -> None:
            file_system = self._get_file_system()
            if not file_system.isdir(self.parent.path):
                file_system.makedirs(self.parent.path, exist_ok=True)
            write(file_system)

        self._request("write", send)

    def compare_and_swap(self, old: bytes | None, new: bytes) -> bool:
        if is_match := self._read_if_exists() == old:
            self.write(new)
        return is_match

    def delete(self) -> None:
        if self.exists():
            self._request("delete", lambda: self._get_file_system().rm_file(self.path))

    def delete_all(self, names: Iterable[str]) -> None:
        # One request each: S3's DeleteObjects needs a checksum that some servers reject.
        for _ in prefetch_map(lambda name: (self / name).delete(), names, depth=DELETE_CONCURRENCY):
            pass


def _describe_error(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    # asyncio's "Connect call failed" omits the reason.
    errno = getattr(error, "errno", None)
    reason = os.strerror(errno) if isinstance(errno, int) and errno > 1 else ""
    return text if reason in text else f"{text} ({reason})"


def _to_file_info(name: str, details: dict[str, Any]) -> FileInfo:
    """Convert one result of fsspec's `info` or `ls`."""
    if details["type"] == "directory":
        return FileInfo(name.rstrip("/") + "/", 0, "")
    size = int(details.get("size") or 0)
    etag = next((details[key] for key in ETAG_FIELDS if details.get(key)), "")
    if isinstance(etag, datetime):
        etag = etag.timestamp()
    return FileInfo(name, size, format_version(size, etag))
