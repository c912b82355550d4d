"""Storage: local disk, S3, HTTP and every other fsspec file system."""

import os
import re
from urllib.parse import unquote

from edgeboxes.errors import UsageError
from edgeboxes.fs.errors import (
    BucketNotFoundError,
    ObjectError,
    ObjectNotFoundError,
    PermanentStorageError,
    StorageError,
    to_object_error,
)
from edgeboxes.fs.local import LocalLocation
from edgeboxes.fs.location import (
    Blob,
    FileInfo,
    KeyRange,
    Listing,
    Location,
    get_portable_version,
    is_temporary,
)
from edgeboxes.fs.options import StorageOptions
from edgeboxes.fs.redaction import redact_secrets
from edgeboxes.fs.urls import HTTP_SCHEMES, S3_SCHEMES, URL_SCHEME_PATTERN, parse_url, redact_url

__all__ = [
    "URL_SCHEME_PATTERN",
    "Blob",
    "BucketNotFoundError",
    "FileInfo",
    "KeyRange",
    "Listing",
    "Location",
    "LocationLike",
    "ObjectError",
    "ObjectNotFoundError",
    "PermanentStorageError",
    "StorageError",
    "StorageOptions",
    "get_portable_version",
    "is_temporary",
    "parse_location",
    "redact_secrets",
    "redact_url",
    "to_object_error",
]

LocationLike = str | os.PathLike[str] | Location


def parse_location(address: LocationLike, options: StorageOptions | None = None) -> Location:
    """The location of a path or URL. No request is made, and wildcards are literal."""
    if isinstance(address, Location):
        return address
    if not isinstance(address, str | os.PathLike):
        raise UsageError(f"a {type(address).__name__} is not a path or a URL")
    text = os.fspath(address)
    if not text:
        raise UsageError("an empty path names no file or directory")
    if not (url := parse_url(text)):
        # As a path, a chained URL or one that `Path` has mangled would be shown with its secrets.
        if re.match(r"\s*(\w+::)*(https?|s3a?|gs|ftp|abfss?|az):\\?/", text, re.IGNORECASE):
            raise UsageError("give a URL as a string that starts with SCHEME://")
        return LocalLocation.from_path(text)
    if url.scheme == "file":
        # `Path.as_uri` escapes names, and users who type the prefix do not.
        path = text[len("file://") :]
        return LocalLocation.from_path(path if os.path.lexists(path) else unquote(path))
    options = options or StorageOptions()
    if url.scheme in S3_SCHEMES:
        from edgeboxes.fs.s3 import S3Location

        return S3Location.from_url(url, options)
    from edgeboxes.fs.http import HttpLocation
    from edgeboxes.fs.hub import HubLocation
    from edgeboxes.fs.remote import RemoteLocation

    classes = {"hf": HubLocation} | dict.fromkeys(HTTP_SCHEMES, HttpLocation)
    return classes.get(url.scheme, RemoteLocation).from_url(url, options)
