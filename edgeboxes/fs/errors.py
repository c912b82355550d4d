"""Storage errors, and the classification of servers' error responses."""

import html
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from edgeboxes.errors import EdgeBoxesError, ItemError

MAX_MESSAGE_LENGTH = 1000
CREDENTIAL_ERROR_CODES = {
    "AuthenticationFailed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidToken",
    "InvalidTokenId",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# The STS and SSO calls that obtain credentials. Their errors never concern an object.
CREDENTIAL_OPERATIONS = ("AssumeRole", "CreateToken", "GetRoleCredentials")
# Codes that have a 4xx status, although the same request may succeed later.
RETRYABLE_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IDPCommunicationError",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
}
ARCHIVED_CODES = {"InvalidObjectState", "BlobArchived", "BlobBeingRehydrated"}


class StorageError(EdgeBoxesError):
    """A request failed, and a later run may succeed."""


class PermanentStorageError(StorageError):
    """The server rejects the request: invalid credentials, no such bucket, or no permission."""

    exit_status = 2


class BucketNotFoundError(PermanentStorageError):
    """A separate class, because one line of a list may name such a bucket."""


class PreconditionFailedError(PermanentStorageError):
    """The condition of a conditional write was false."""


class ObjectError(ItemError):
    """One object is unreadable.

    `kind` is missing, forbidden, archived, unavailable, too-large or changed.
    """


class ObjectNotFoundError(ObjectError):
    """The object does not exist."""


class RetryableError(Exception):
    """One attempt failed, and the next may succeed. `retry_after` is in seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def make_not_found_error(uri: str) -> ObjectNotFoundError:
    return ObjectNotFoundError("missing", f"{uri} does not exist")


def to_object_error(error: StorageError) -> ObjectError:
    """Attribute `error` to one object, after other objects of the source were read."""
    kind = "missing" if isinstance(error, BucketNotFoundError) else "unavailable"
    return ObjectError(kind, str(error))


def check_size(size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise ObjectError("too-large", f"{size:,} bytes exceeds the limit of {limit:,}")


@dataclass(eq=False)
class HttpError(Exception):
    """An error response. Every field but `status` is empty if the server did not send it."""

    status: int
    code: str = ""
    message: str = ""
    operation: str = ""
    retry_after: float = 0

    def __str__(self) -> str:
        summary = " ".join(filter(None, (self.operation, str(self.status), self.code)))
        message = " ".join(self.message.split())[:MAX_MESSAGE_LENGTH]
        return f"{summary}: {message}" if message else summary

    def to_storage_error(self, action: str, uri: str, denial_hint: str = "") -> Exception:
        """The error to raise when `action` (read, list, write or delete) fails on `uri`."""
        status, code, prefix = self.status, self.code, f"cannot {action} {uri}"
        if code in ("XMinioStorageFull", "QuotaExceeded") or status == 507:
            return StorageError(f"{prefix}: the storage is full ({self})")
        if (status >= 500 and status != 501) or status in (408, 429) or code in RETRYABLE_CODES:
            return RetryableError(f"the server returned {self}", self.retry_after)
        if self.operation.startswith(CREDENTIAL_OPERATIONS):
            return PermanentStorageError(f"{prefix}: cannot obtain AWS credentials ({self})")
        if code in CREDENTIAL_ERROR_CODES:
            return PermanentStorageError(f"{prefix}: the server rejected the credentials ({self})")
        if code == "NoSuchBucket":
            return BucketNotFoundError(f"{prefix}: there is no bucket {uri.split('/')[2]!r}")
        if status == 412 or (action == "write" and code == "NoSuchKey"):
            return PreconditionFailedError(f"{prefix}: the server returned {self}")
        if status in (404, 410) and code != "NoSuchAccessPoint" and action != "write":
            return make_not_found_error(uri)
        if action == "read" and code in ARCHIVED_CODES:
            return ObjectError("archived", f"{uri} is archived and must be restored first")
        if status in (401, 403) or code.startswith("KMS."):
            text = f"{prefix}: access denied{denial_hint} ({self})"
            if action == "read":
                return ObjectError("forbidden", text)
            return PermanentStorageError(text)
        return PermanentStorageError(f"{prefix}: the server returned {self}")


def parse_error_response(
    status: int, headers: Mapping[str, str], body: str = "", operation: str = ""
) -> HttpError:
    """Read the code and message from S3's or Azure's XML, or from Azure's or the Hub's headers."""
    tags = dict(re.findall(r"<(Code|Message)>([^<]*)<", body))
    code = tags.get("Code") or headers.get("x-ms-error-code") or headers.get("x-error-code", "")
    message = html.unescape(tags.get("Message", "")) or headers.get("x-error-message", "")
    return HttpError(status, code, message, operation, _parse_retry_after(headers))


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return 0


def extract_http_error(error: BaseException) -> HttpError | None:
    """The error response behind a library's exception, or None if the server sent none."""
    for link in _iter_causes(error):  # s3fs, adlfs and huggingface_hub wrap it in an OSError.
        if isinstance(link, HttpError):
            return link
        response = getattr(link, "response", None)
        if isinstance(response, dict) and "Error" in response:  # botocore
            metadata = response.get("ResponseMetadata", {})
            status = metadata.get("HTTPStatusCode", 0)
            code, message = (response["Error"].get(name) or "" for name in ("Code", "Message"))
            operation = getattr(link, "operation_name", "")
            retry_after = _parse_retry_after(metadata.get("HTTPHeaders", {}))
            return HttpError(
                status, code.removeprefix(str(status)), message, operation, retry_after
            )
        if (status := getattr(response, "status_code", 0)) >= 400:  # Azure, huggingface_hub
            http_error = parse_error_response(status, getattr(response, "headers", {}))
            http_error.message = http_error.message or str(link).partition("\n")[0]
            return http_error
    # Not in the causes: aiohttp's parser gives a truncated body the code 400.
    for name in ("status", "code"):  # aiohttp, gcsfs
        if isinstance(status := getattr(error, name, None), int) and 400 <= status < 600:
            return HttpError(status, message=str(getattr(error, "message", "")))
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return HttpError(404)
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return HttpError(403, message=str(error).partition("\n")[2])
    return HttpError(403) if isinstance(error, PermissionError) else None


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
