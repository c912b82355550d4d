"""URL parsing that separates the public parts from those that may be secret."""

import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

URL_SCHEME_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
S3_SCHEMES = ("s3", "s3a")
HTTP_SCHEMES = ("http", "https")
AZURE_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs")
# In these schemes the text before `@` is a container, a bucket or an account, and never a token.
_PUBLIC_USER_SCHEMES = (*AZURE_SCHEMES, "oci", "sftp", "ssh")

_DELIMITER_PATTERN = re.compile(r"[/?#]")
_HOST_AND_PORT_PATTERN = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
_ACCESS_POINT_PATTERN = re.compile(
    r"arn:aws[\w-]*:s3[\w-]*:[\w-]*:\d{12}:(outpost[/:][\w-]+[/:])?accesspoint[/:][\w.-]+(?=/|$)"
)
# `user:123/x@host/` is also valid as `host:port/path`. It is read as a password unless the part
# before the colon can only be a host, the digits are a common port, or no host follows the `@`.
_NUMERIC_PASSWORD_PATTERN = re.compile(
    r"""
    (?!localhost:) ([^:/?#@]+@)? [^:/?#@.\[]+ (\.[^:/?#@.]+)?
    : (?!(80|443|3000|5000|[89]\d{3})\b) \d+
    (/[^?@]*|[?#][^=@]*|/[^@?]*\?[^=@]*) @
    (?![^/?#]*\.(jpe?g|png|webp|avif|gif|bmp|tiff?)([?#]|$))
    ([a-z][\w.-]*|\d[\w-]*(\.[\w-]+)+|\[[\da-f:]+\]) (:\d+)? ([/?#]|$)
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Url(NamedTuple):
    scheme: str
    userinfo: str  # `user:password@`, or empty.
    host: str
    path: str
    query: str  # With its `?`, or empty.

    @property
    def redacted(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    @property
    def secrets(self) -> list[str]:
        """The password or token, and each value of the query."""
        user, colon, password = self.userinfo.removesuffix("@").partition(":")
        values = (field.partition("=")[2] or field for field in self.query[1:].split("&"))
        return [password if colon and password else user, *values]

    def __repr__(self) -> str:
        return f"Url({self.redacted!r})"


def parse_url(text: str) -> Url | None:
    """The parts of `scheme://...`, or None for a path. In object stores `?` and `#` are literal."""
    if not (match := URL_SCHEME_PATTERN.match(text)):
        return None
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme in S3_SCHEMES and (arn := _ACCESS_POINT_PATTERN.match(rest)):
        return Url(scheme, "", arn[0], rest[arn.end() :], "")
    end = _find_authority_end(rest, 0)
    if "@" in rest[end:] and (
        not _HOST_AND_PORT_PATTERN.fullmatch(rest[:end].rpartition("@")[2])
        or _NUMERIC_PASSWORD_PATTERN.match(rest)
    ):
        # Users paste passwords that contain `/`, `?` or `#` without escaping them.
        end = _find_authority_end(rest, rest.index("@", end))
    authority = rest[:end]
    userinfo, _, host = authority.rpartition("@")
    if scheme in _PUBLIC_USER_SCHEMES and ":" not in userinfo:
        userinfo, host = "", authority
    if userinfo:
        userinfo = _DELIMITER_PATTERN.sub(lambda match: quote(match[0], safe=""), userinfo) + "@"
    path, query = rest[end:], ""
    if scheme in HTTP_SCHEMES + AZURE_SCHEMES:
        # The host is a placeholder, so that an invalid one is not echoed in a ValueError.
        _, _, path, query, _ = urlsplit("//host" + path)
    return Url(scheme, userinfo, host, path, query and "?" + query)


def is_access_point(bucket: str) -> bool:
    return bool(_ACCESS_POINT_PATTERN.fullmatch(bucket))


def _find_authority_end(text: str, start: int) -> int:
    return match.start() if (match := _DELIMITER_PATTERN.search(text, start)) else len(text)


def redact_url(text: str) -> str:
    r"""A path or URL without user information, query or fragment, for a key or a message.

    >>> redact_url("//host/a.jpg?sig=x"), redact_url(r"https:\/\/me:x@host\/a.jpg?sig=x")
    ('//host/a.jpg', 'https://host/a.jpg')
    """
    if ":\\/\\/" in text:  # Copied from JSON.
        text = text.replace("\\/", "/")
    # A UNC path also starts with `//`, but contains neither `?` nor `:`.
    if text.startswith("//") and re.match(r"//([^/]*:.*@|.*\?)", text):
        return redact_url("http:" + text).removeprefix("http:")
    if "://" not in text or not (match := URL_SCHEME_PATTERN.search(text)):
        return text
    url = parse_url(text[match.start() :])
    assert url
    return text[: match.end()] + url.host + url.path


def redact_endpoint(endpoint: str) -> str:
    """An S3 endpoint without user information or a query, of which S3 uses neither."""
    scheme = match[0] if (match := URL_SCHEME_PATTERN.match(endpoint)) else ""
    # An endpoint has no other use for `@`, so whatever precedes one is user information.
    address = endpoint.removeprefix(scheme).rpartition("@")[2]
    return scheme + address.partition("?")[0].rstrip("/")
