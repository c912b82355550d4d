"""Removal of known secrets from messages."""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from edgeboxes.fs.urls import redact_url

PLACEHOLDER = "***"
# A shorter value would also match ordinary words and names.
MIN_KNOWN_SECRET_LENGTH, MIN_REQUEST_SECRET_LENGTH = 8, 4

_SECRET_NAME_PATTERN = re.compile(
    r"(secret|token|password|credential|connection_string|(access|account|secret|api|s3)_key)$",
    re.IGNORECASE,
)
# A URL, without the punctuation or the quotation mark that follows it in a sentence.
_URL_PATTERN = re.compile(r"""(?<![\w/\\])(\w{2,}:)?\\?/\\?/\S*[^\s'"),.:;>\]]""")
# Also matches in a relative URL, and in a URL that contains a space.
_SECRET_PARAMETER_PATTERN = re.compile(
    r"""([?&][\w.-]{0,32}(?:sig|signature|token|credential|key|password|secret)=)[^\s&'"]+""",
    re.IGNORECASE,
)

_registered_secrets: set[str] = set()


def register_secrets(*secrets: str | None) -> None:
    """Make `redact_secrets` remove these values from every later message of this process."""
    _registered_secrets.update(filter(None, secrets))


def select_secrets(settings: Mapping[str, object]) -> list[str]:
    """The values in `settings` whose names, such as `HF_TOKEN` or `secret`, mark them as secret."""
    return [str(value) for name, value in settings.items() if _SECRET_NAME_PATTERN.search(name)]


def redact_secrets(text: str, request_secrets: Iterable[str] = ()) -> str:
    """`text` without registered secrets, secrets in the environment, or those of any URL in it.

    `request_secrets` are removed too. They belong to one URL, and are too many to register.
    """
    known_secrets = (*_registered_secrets, *select_secrets(os.environ))
    values = _list_spellings(known_secrets, MIN_KNOWN_SECRET_LENGTH)
    values |= _list_spellings(request_secrets, MIN_REQUEST_SECRET_LENGTH)
    text = _URL_PATTERN.sub(_redact_matched_url, text)
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, PLACEHOLDER)
    return _SECRET_PARAMETER_PATTERN.sub(rf"\1{PLACEHOLDER}", text)


def _redact_matched_url(match: re.Match[str]) -> str:
    # With neither character there is no secret, and a `#` may be part of a key.
    return redact_url(match[0]) if "?" in match[0] or "@" in match[0] else match[0]


def _list_spellings(secrets: Iterable[str], min_length: int) -> set[str]:
    """Each secret as a library may print it. `repr` escapes a newline, so lines count apart."""
    parts = {part for secret in secrets for part in (secret, *secret.split())}
    spellings = (
        spelling
        for part in parts
        for spelling in (part, unquote(part), quote(part, safe="", errors="replace"))
        if len(part) >= min_length
    )
    return set(spellings)
