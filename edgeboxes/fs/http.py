"""HTTP servers, and the ranged GET that S3 and the Hub share with them.

fsspec's `cat_file` drops the headers, so it would need a second request for the size and version.
"""

import os
import re
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
import fsspec
from fsspec.asyn import get_loop, sync
from yarl import URL

from edgeboxes.fs.errors import (
    HttpError,
    ObjectError,
    RetryableError,
    check_size,
    extract_http_error,
    parse_error_response,
)
from edgeboxes.fs.location import Blob, FileInfo, format_version
from edgeboxes.fs.options import StorageOptions
from edgeboxes.fs.remote import Remote, RemoteLocation
from edgeboxes.fs.urls import HTTP_SCHEMES, Url

# Sends a GET with these additional headers, and raises if the response is an error.
SendGet = Callable[[dict[str, str]], Awaitable[aiohttp.ClientResponse]]

CONNECT_TIMEOUT = 5.0
MAX_REDIRECTS = 10
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
MAX_ERROR_BODY_BYTES = 1 << 14
# These two end a response that never would, such as a camera's video stream.
MAX_UNSIZED_BYTES = 1 << 30
MIN_BYTES_PER_SECOND = 5000
# Existing escapes are kept, since a signature covers them.
_SAFE_CHARACTERS = "%/:@!$&'()*+,;=~"


def fetch_range(
    send_get: SendGet, start: int, stop: int | None, limit: int | None, timeout: float
) -> Blob | None:
    """Run one GET on fsspec's event loop. None if the range starts beyond the end."""
    last = "" if stop is None else stop - 1
    byte_range = f"bytes={start}" if start < 0 else f"bytes={start}-{last}"

    async def receive() -> Blob:
        async with await send_get({"Range": byte_range} if start or stop else {}) as response:
            if response.status == 206:  # The body is the requested range.
                return await _read_body(response, 0, None, limit, timeout)
            return await _read_body(response, start, stop, limit, timeout)

    try:
        return sync(get_loop(), receive)
    except Exception as error:
        if (
            (start or stop)
            and (http_error := extract_http_error(error))
            and http_error.status == 416
        ):
            return None
        raise


async def _read_body(
    response: aiohttp.ClientResponse,
    start: int,
    stop: int | None,
    limit: int | None,
    timeout: float,
) -> Blob:
    """Bytes `start` to `stop` of the body. Other bytes are read only to find an unknown size."""
    headers = response.headers
    total = headers.get("Content-Range", "").rpartition("/")[2]
    size = int(total) if total.isdigit() else response.content_length
    if response.status != 206 and headers.get("Content-Encoding", "identity") != "identity":
        size = None  # Content-Length counts the compressed bytes.
    check_size(size or 0, limit)
    chunks, offset, deadline = [], 0, time.monotonic() + 3 * timeout
    async for chunk in response.content.iter_any():
        if stop is None or offset < stop:
            chunks.append(chunk[max(start - offset, 0) : None if stop is None else stop - offset])
        offset += len(chunk)
        check_size(offset, limit)
        if size is None and offset > MAX_UNSIZED_BYTES:
            message = f"the response exceeds the limit of {MAX_UNSIZED_BYTES:,} bytes"
            raise ObjectError("too-large", f"{message}, and has no Content-Length")
        if size and stop and stop <= offset < size:
            break
        if time.monotonic() > deadline + offset / MIN_BYTES_PER_SECOND:
            raise RetryableError(f"the download is slower than {MIN_BYTES_PER_SECOND:,} bytes/s")
    size = offset if size is None else size
    etag = headers.get("ETag") or headers.get("Last-Modified", "")
    return Blob(b"".join(chunks)[min(start, 0) :], size, format_version(size, etag))


async def read_error_response(response: aiohttp.ClientResponse, operation: str = "") -> HttpError:
    async with response:
        # Only an object store's XML has a code and a message. A web page may be slow or endless.
        has_details = operation or "xml" in response.content_type
        body = b""
        while has_details and len(body) < MAX_ERROR_BODY_BYTES and not response.content.at_eof():
            body += await response.content.readany()
    text = body.decode(errors="replace")
    return parse_error_response(response.status, response.headers, text, operation)


def fetch_url(
    url: str,
    headers: dict[str, str],
    start: int,
    stop: int | None,
    limit: int | None,
    timeout: float,
) -> Blob | None:
    """`fetch_range` for a URL. `headers` are not sent to another origin after a redirect."""
    send_get = partial(_send_get, _get_session_owner(os.getpid()), url, headers, timeout)
    return fetch_range(send_get, start, stop, limit, timeout)


@cache
def _get_session_owner(pid: int) -> Any:
    """The file system whose connection pool a process shares. fsspec closes the pool at exit."""
    return fsspec.filesystem("http")


async def _send_get(
    file_system: Any,
    url: str,
    private_headers: dict[str, str],
    timeout: float,
    headers: dict[str, str],
) -> aiohttp.ClientResponse:
    """Follow redirects here, since aiohttp either requotes a target or sends its spaces raw."""
    session, origin = await file_system.set_session(), urlsplit(url)[:2]
    headers = headers | {"Accept-Encoding": "identity"}
    for _ in range(MAX_REDIRECTS + 1):
        response = await session.get(
            _encode_url(url),
            headers=headers | private_headers if urlsplit(url)[:2] == origin else headers,
            proxy=_get_proxy(url),
            timeout=_make_timeout(timeout),
            allow_redirects=False,
        )
        if response.status < 300:
            return response
        if response.status not in REDIRECT_STATUSES or "Location" not in response.headers:
            raise await read_error_response(response)
        response.release()
        target = response.headers["Location"]
        url = target if urlsplit(target).scheme in HTTP_SCHEMES else urljoin(url, target)
    raise HttpError(response.status, message=f"more than {MAX_REDIRECTS} redirects")


def _encode_url(url: str) -> URL:
    """Escape only the characters that cannot be sent as they are."""
    scheme, authority, path, query, _ = urlsplit(url)
    path = quote(path, _SAFE_CHARACTERS, errors="surrogateescape")
    path = re.sub("%(?![0-9A-Fa-f]{2})", "%25", path)
    query = query and "?" + quote(query, _SAFE_CHARACTERS + "?[]", errors="surrogateescape")
    return URL(f"{URL(f'{scheme}://{authority}')}{path}{query}", encoded=True)


def _get_proxy(url: str) -> str | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY select.

    aiohttp's `trust_env` would also send the default login of ~/.netrc to every host of a list.
    """
    scheme, authority = urlsplit(url)[:2]
    proxy = getproxies_environment().get(scheme)
    if not proxy or proxy_bypass(authority):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _make_timeout(timeout: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=min(timeout, CONNECT_TIMEOUT), sock_read=timeout)


@dataclass(frozen=True)
class HttpLocation(RemoteLocation):
    """`path` is a complete URL. The user information and the query are added only to requests."""

    short_retry_attempts = 4  # About 0.3 seconds of back-off: dead links are common.

    @classmethod
    def from_url(cls, url: Url, options: StorageOptions) -> Self:
        return cls(url.redacted, Remote(f"{url.scheme}://{url.host}", options), url)

    @property
    def uri(self) -> str:
        return self.path.rstrip("/")

    def __truediv__(self, name: str) -> Self:
        name, separator, query = name.partition("?")
        origin = self.origin._replace(query=separator + query) if separator else self.origin
        return replace(self, path=self._prefix + name, origin=origin)

    def _make_auth_headers(self) -> dict[str, str]:
        if not self.origin.userinfo:
            return {}
        user, _, password = self.origin.userinfo.removesuffix("@").partition(":")
        credentials = b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        return {"Authorization": f"Basic {credentials}"}

    def _get_file_system(self) -> Any:
        return fsspec.filesystem(
            "http",
            client_kwargs={"timeout": _make_timeout(self.remote.options.timeout)},
            headers=self._make_auth_headers(),
            proxy=_get_proxy(self.remote.base_url),
        )

    def _fetch(
        self, start: int, stop: int | None, limit: int | None, listed_version: str = ""
    ) -> Blob | None:
        # A `#` in a name that was joined to a root is not a fragment.
        url = (self.path + self.origin.query).replace("#", "%23")
        headers, timeout = self._make_auth_headers(), self.remote.options.timeout
        return self._request("read", lambda: fetch_url(url, headers, start, stop, limit, timeout))

    def stat(self) -> FileInfo:
        # A signed URL allows only GET. Only an empty file has no first byte.
        blob = self._fetch(0, 1, None) or self.get()
        return FileInfo(self.name, blob.size, blob.version)
