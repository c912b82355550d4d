"""From a path or URL, as a list or an annotation file spells it, to a key without secrets."""

import hashlib
import posixpath
import re
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from edgeboxes.fs import URL_SCHEME_PATTERN, redact_url
from edgeboxes.fs.urls import parse_url

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif"),
        *("bmp", "dib", "tif", "tiff", "gif"),
    )
)

# `https:\/\/` from JSON, `https:/` from a path library, or `https:\\`.
_MANGLED_SCHEME = re.compile(r"^(https?):[/\\]+", re.IGNORECASE)
# The `?` of `what?.jpg` starts no query.
_RELATIVE_QUERY = re.compile(r"\?(?![^=]*\.\w{3,4}$)")
# Parameters that change when a URL is signed again: those of Amazon, Google, Azure, CloudFront,
# Alibaba, Akamai, Swift and Meta, and the usual names of tokens.
_SIGNATURE_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|token|expires?|expiry|credential|secret|password|hmac).*"
    r"|.*(api|access)[_-]?(key)?(id)?|key-pair-id|policy|auth.*|jwt|nonce|exp|ts|timestamp|verify"
    r"|sig|s[veptrs]|spr|srt|sip|sk(oid|tid|[tesv])|hdn(ts|ea)|temp_url_.*|o[he]|_nc_.*",
    re.IGNORECASE,
)
# A script, or a parameter that selects the image, shows that the path alone identifies nothing.
_SCRIPT_SUFFIXES = frozenset({".php", ".asp", ".aspx", ".ashx", ".axd", ".jsp", ".cgi", ".cfm"})
_SELECTOR_PARAMETER = re.compile(
    r"(^|&)((image|img|photo|file|asset|media)?_?(id|name)|image|img|file|path|url|src)=", re.I
)


def get_suffix(name: str) -> str:
    """Return the extension in lower case, with its dot. A number, as in `frame.0042`, is none."""
    stem, dot, last = name.rpartition("/")[2].lower().rpartition(".")
    if not dot or last.isdigit() or len(last) > 12 or " " in last:
        return ""
    return f".tar.{last}" if last in ("gz", "bz2", "xz") and stem.endswith(".tar") else f".{last}"


def has_image_suffix(name: str) -> bool:
    return get_suffix(redact_name(name)) in IMAGE_SUFFIXES


def is_url(name: str) -> bool:
    return "://" in name and bool(URL_SCHEME_PATTERN.match(name))


def normalize_path(name: str) -> str:
    """Return a path with `/` separators and no `./`, or a URL without JSON escapes."""
    if ":" in name and (_MANGLED_SCHEME.match(name) or ":\\/\\/" in name):
        return _MANGLED_SCHEME.sub(r"\1://", _unescape_json(name))
    if "://" in name and is_url(name):
        return name
    path, mark, query = name.partition("?")
    path = path.replace("\\/", "/").replace("\\", "/")
    if "//" in path or "./" in path:
        path = posixpath.normpath(path) + "/" * path.endswith("/")
    return path + mark + _unescape_json(query)


def _unescape_json(text: str) -> str:
    return text.replace("\\/", "/").replace("\\u0026", "&").replace("\\u003d", "=")


def split_query(name: str, is_web_root: bool = False) -> tuple[str, str]:
    """Return the part of a normalized name that may be shown, and its query without the `?`.

    With `is_web_root`, every `?` in a relative name starts a query.
    """
    if name.startswith("//"):
        public, query = split_query("http:" + name)
        is_file_name = not is_web_root and "@" not in name and not _RELATIVE_QUERY.search(name)
        return (name, "") if is_file_name else (public.removeprefix("http:"), query)
    if "://" in name and (url := parse_url(name)):
        return redact_url(name), url.query[1:]
    if "?" in name and (is_web_root or _RELATIVE_QUERY.search(name)):
        name, _, query = name.partition("?")
        return redact_url(name), query
    return redact_url(name), ""


def redact_name(name: str) -> str:
    """Remove the login and query from a URL, whether absolute, relative or JSON-escaped.

    >>> redact_name("0.jpg?sig=x"), redact_name("//me:pw@host/a.jpg"), redact_name("what?.jpg")
    ('0.jpg', '//host/a.jpg', 'what?.jpg')
    """
    if "?" not in name and "@" not in name and "#" not in name:
        return name
    normalized = normalize_path(name)
    public, _ = split_query(normalized)
    return name if public == normalized else public


class KeyAssigner:
    """Gives each name of one list its key: the name without secrets, plus a digest if necessary.

    A key must survive signing the list again, so the digest omits signature parameters. Their
    names cannot all be known, so there is a digest only if the query evidently selects the image,
    or if two names of the list would otherwise share a key.

    `iter_names` yields all normalized names again, and is called once if any has a query.
    `split` is `split_query` for the list's image root.
    """

    def __init__(
        self,
        iter_names: Callable[[], Iterable[str]],
        split: Callable[[str], tuple[str, str]] = split_query,
    ) -> None:
        self._iter_names, self._split = iter_names, split

    def get_key(self, name: str) -> str:
        public, query = self._split(name)
        if not query:
            return public
        identity = _remove_signature(query)
        shared_paths, shared_identities = self._shared_hashes
        if hash((public, identity)) in shared_identities:
            identity = query  # What looked like a signature is the only difference.
        elif not identity or not (hash(public) in shared_paths or _is_selector(public, identity)):
            return public
        digest = hashlib.sha256(f"{public}?{identity}".encode(errors="replace")).hexdigest()
        return f"{public}/~{digest[:16]}"

    @cached_property
    def _shared_hashes(self) -> tuple[set[int], set[int]]:
        """The paths, and the paths with unsigned queries, that several distinct names have."""
        hashes = array("q")  # 24 bytes a name, where sets of strings would take ten times that.
        for public, query in map(self._split, self._iter_names()):
            identity = query and _remove_signature(query)
            hashes.extend((hash(public), hash((public, identity)), hash((public, query))))
        table = np.frombuffer(hashes, np.int64).reshape(-1, 3)
        distinct = table[np.unique(table[:, 2], return_index=True)[1]]
        return _find_repeated(distinct[:, 0]), _find_repeated(distinct[:, 1])


def _remove_signature(query: str) -> str:
    parameters = query.split("&")
    return "&".join(
        sorted(p for p in parameters if not _SIGNATURE_PARAMETER.fullmatch(p.partition("=")[0]))
    )


def _is_selector(path: str, query: str) -> bool:
    suffix = get_suffix(path)
    if suffix in IMAGE_SUFFIXES:
        return False
    return suffix in _SCRIPT_SUFFIXES or bool(_SELECTOR_PARAMETER.search(query))


def _find_repeated(hashes: np.ndarray) -> set[int]:
    values, counts = np.unique(hashes, return_counts=True)
    return set(values[counts > 1].tolist())
