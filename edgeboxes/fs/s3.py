"""Amazon S3 and compatible servers."""

import base64
import hashlib
import math
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

from botocore import exceptions

from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs.errors import (
    ObjectError,
    ObjectNotFoundError,
    PermanentStorageError,
    PreconditionFailedError,
    RetryableError,
    make_not_found_error,
)
from edgeboxes.fs.http import fetch_range
from edgeboxes.fs.location import (
    Blob,
    DirectoryFilter,
    FileInfo,
    KeyRange,
    Listing,
    format_version,
    make_temporary_name,
)
from edgeboxes.fs.options import StorageOptions, get_environment_endpoint
from edgeboxes.fs.remote import Remote, RemoteLocation
from edgeboxes.fs.s3_client import Connection, get_connection
from edgeboxes.fs.s3_listing import Page, list_in_parallel, parse_page
from edgeboxes.fs.urls import Url, is_access_point
from edgeboxes.utils.prefetch import prefetch_map

# Formats of an ETag in If-Match. Ceph and DigitalOcean Spaces accept it only without quotes.
IF_MATCH_FORMATS = ('"{}"', "{}")
MIN_UPLOAD_BYTES_PER_SECOND = 50_000
MIN_PART_BYTES, MAX_PARTS, PART_CONCURRENCY = 16 << 20, 10_000, 4
NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    OSError,
)


@dataclass(frozen=True)
class S3Location(RemoteLocation):
    """`path` is the key. It is passed separately from the bucket, so no character is special."""

    @classmethod
    def from_url(cls, url: Url, options: StorageOptions) -> Self:
        has_port = ":" in url.host and not is_access_point(url.host)
        if not url.host or url.userinfo or has_port or url.path[:1] not in ("", "/"):
            raise UsageError(
                "an S3 URL is s3://BUCKET/PREFIX or s3://ACCESS_POINT_ARN/PREFIX, "
                "with no credentials or port"
            )
        return cls(url.path[1:].rstrip("/"), Remote(f"s3://{url.host}/", options), url)

    @property
    def uri(self) -> str:
        return super().uri.removesuffix("/")

    @property
    def _is_in_directory_bucket(self) -> bool:
        return self.origin.host.endswith(("--x-s3", "--xa-s3"))

    @property
    def supports_key_ranges(self) -> bool:
        return not self._is_in_directory_bucket  # These list their keys in no order.

    def _get_canonical_uri(self) -> str:
        options = self.remote.options
        return f"{options.endpoint or options.profile or get_environment_endpoint()} {self.uri}"

    def _has_same_server(self, other: RemoteLocation) -> bool:
        return isinstance(other, S3Location) and other.remote.options == self.remote.options

    def _get_connection(self) -> Connection:
        connection = get_connection(self.remote.options, self.remote.is_signed)
        if self.remote.is_signed and not connection.credentials:
            # Unsigned requests would make every private object look forbidden.
            raise RetryableError("this machine has no AWS credentials")
        self.remote.is_signed = bool(connection.credentials)
        return connection

    def _is_permanent(self, error: Exception) -> bool:
        is_invalid_setting = isinstance(error, exceptions.BotoCoreError | ValueError)
        return is_invalid_setting and not isinstance(error, NETWORK_ERRORS)

    def _get_denial_hint(self) -> str:
        if self.remote.is_signed:
            return ""
        reason = "is anonymous" if self.remote.options.anonymous else "found no AWS credentials"
        return f", and this run {reason}"

    def _get_bucket_parameters(self, connection: Connection) -> dict[str, str]:
        payer = {"RequestPayer": "requester"} if connection.requester_pays else {}
        return {"Bucket": self.origin.host} | payer

    def _call_s3_method(self, action: str, method: str, **parameters: Any) -> Any:
        def send() -> Any:
            connection = self._get_connection()
            file_system = connection.get_object_clients().file_system
            bucket = self._get_bucket_parameters(connection)
            return file_system.call_s3(method, Key=self.path, **bucket, **parameters)

        return self._request(action, send)

    def _fetch(
        self, start: int, stop: int | None, limit: int | None, listed_version: str = ""
    ) -> Blob | None:
        if not self.path:
            raise make_not_found_error(self.uri)

        def send() -> Blob | None:
            getter = self._get_connection().get_object_clients().getter
            send_get = partial(getter.send_get, self.origin.host, self.path)
            return fetch_range(send_get, start, stop, limit, self.remote.options.timeout)

        return self._request("read", send)

    def stat(self) -> FileInfo:
        if not self.path:
            raise make_not_found_error(self.uri)
        try:
            response = self._call_s3_method("read", "head_object")
        except ObjectNotFoundError:
            raise
        except (ObjectError, PermanentStorageError):
            response = None
        if response is None:
            # A response to HEAD has no body, so only GET returns the error's code and message.
            return FileInfo(self.name, *(self._fetch(0, 1, None) or self.get())[1:])
        size = response["ContentLength"]
        return FileInfo(self.name, size, format_version(size, response["ETag"]))

    def _list_page(self, token: str | None, **parameters: str | int) -> Page:
        parameters |= {"Prefix": self._prefix} | ({"ContinuationToken": token} if token else {})
        if "StartAfter" in parameters:
            parameters["StartAfter"] = f"{self._prefix}{parameters['StartAfter']}"

        def send() -> Page:
            connection = self._get_connection()
            bucket = self._get_bucket_parameters(connection)
            response = connection.get_list_client().list_objects_v2(**bucket, **parameters)
            return parse_page(response["Xml"], self._prefix)

        try:
            return self._request("list", send)
        except ObjectNotFoundError:  # S3 lists a missing prefix as empty, so this is not S3.
            raise PermanentStorageError(f"cannot list {self}: the server returned 404") from None

    def list_pages(self, directory_filter: DirectoryFilter = bool) -> Iterator[list[FileInfo]]:
        return list_in_parallel(self._list_page, deque([KeyRange()]), self.supports_key_ranges)

    def list_key_range(self, key_range: KeyRange, max_keys: int) -> Listing:
        pending = deque([key_range])
        pages = list_in_parallel(self._list_page, pending, self.supports_key_ranges, max_keys)
        return Listing(list(chain.from_iterable(pages)), list(pending))

    def list_children(self) -> Iterator[FileInfo]:
        token = None
        while True:
            files, token = self._list_page(token, Delimiter="/")
            yield from (info for info in files if info.name)
            if not token:
                return

    def write(self, data: bytes, **condition: str) -> None:
        self._send_body("put_object", bytes(data), **condition)

    def _send_body(self, method: str, data: bytes, **parameters: Any) -> Any:
        if self._is_in_directory_bucket:  # These reject Content-MD5, and many other servers CRC32.
            name, digest = "ChecksumCRC32", zlib.crc32(data).to_bytes(4)
        else:
            name, digest = "ContentMD5", hashlib.md5(data, usedforsecurity=False).digest()
        parameters[name] = base64.b64encode(digest).decode()
        # aiohttp's timeout covers only reads, so a stalled upload needs its own.
        timeout = 2 * self.remote.options.timeout + len(data) / MIN_UPLOAD_BYTES_PER_SECOND
        return self._call_s3_method("write", method, Body=data, timeout=timeout, **parameters)

    def upload_file(self, path: Path) -> None:
        size = path.stat().st_size
        part_size = max(MIN_PART_BYTES, math.ceil(size / MAX_PARTS))
        if size <= part_size:
            return self.write(path.read_bytes())
        checksum = {"ChecksumAlgorithm": "CRC32"} if self._is_in_directory_bucket else {}
        metadata = {"upload": make_temporary_name()}
        call = partial(self._call_s3_method, "write")
        upload_id = call("create_multipart_upload", Metadata=metadata, **checksum)["UploadId"]

        def upload_part(index: int) -> dict[str, Any]:
            with path.open("rb") as file:
                file.seek(index * part_size)
                data = file.read(part_size)
            part = {"PartNumber": index + 1}
            response = self._send_body("upload_part", data, UploadId=upload_id, **part)
            names = ("ETag", "ChecksumCRC32") if checksum else ("ETag",)
            return part | {name: response[name] for name in names if name in response}

        try:
            indexes = range(math.ceil(size / part_size))
            parts = list(prefetch_map(upload_part, indexes, depth=PART_CONCURRENCY))
            call("complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
        except BaseException as error:
            call = partial(self.with_short_retries()._call_s3_method, "write")
            with suppress(EdgeBoxesError):
                call("abort_multipart_upload", UploadId=upload_id)
            with suppress(EdgeBoxesError):
                # If the last response was lost, its retry finds that the upload no longer exists.
                is_rejected = isinstance(error, PermanentStorageError)
                if is_rejected and metadata["upload"] in call("head_object")["Metadata"].values():
                    return
            raise

    def compare_and_swap(self, old: bytes | None, new: bytes) -> bool:
        if not self.parent.has_conditional_writes():
            return super().compare_and_swap(old, new)
        assert self.remote.if_match_format
        return self._write_conditionally(old, new, self.remote.if_match_format)

    def _write_conditionally(self, old: bytes | None, new: bytes, if_match_format: str) -> bool:
        condition = {"IfNoneMatch": "*"}
        try:
            if old is not None:
                data, _, version = self.get()
                if data != old:
                    return False
                condition = {"IfMatch": if_match_format.format(version.partition("-")[2])}
            self.write(new, **condition)
        except ObjectNotFoundError:
            return False
        except PreconditionFailedError:
            # A write whose response was lost is retried, and then conflicts with itself.
            return self._read_if_exists() == new
        return True

    def has_conditional_writes(self) -> bool:
        if self.remote.if_match_format is None:
            probe = self / make_temporary_name()
            probe.write(b"0")
            supported_formats = filter(probe._supports_if_match, IF_MATCH_FORMATS)
            self.remote.if_match_format = next(supported_formats, "")
            probe.delete()
        return bool(self.remote.if_match_format)

    def _supports_if_match(self, if_match_format: str) -> bool:
        """Whether a write to this object succeeds with a true condition, and only then."""
        write = partial(self._write_conditionally, if_match_format=if_match_format)
        with suppress(PermanentStorageError):  # Backblaze B2 returns NotImplemented.
            if write(None, b"1") or not write(b"0", b"2"):
                return False
            try:
                self.write(b"3", IfMatch=if_match_format.format(32 * "0"))
            except PreconditionFailedError:
                return True
        return False

    def delete(self) -> None:
        with suppress(ObjectNotFoundError):
            self._call_s3_method("delete", "delete_object")
