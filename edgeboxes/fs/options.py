"""Endpoints, credentials and timeouts for one side of a job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from edgeboxes.errors import UsageError
from edgeboxes.fs.urls import redact_endpoint
from edgeboxes.options import Options, make_option, make_switch, parse_text


def _read_seconds(variable: str, default: float) -> float:
    value = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"\d*\.?\d+", value) or float(value) == 0:
        raise UsageError(f"{variable} must be a positive number of seconds: {value!r}")
    return float(value)


def get_environment_endpoint() -> str | None:
    value = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    is_ignored = os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true"
    return redact_endpoint(value) if value and not is_ignored else None


def get_fsspec_config(*protocols: str) -> dict[str, Any]:
    """What `FSSPEC_*` variables and fsspec's configuration files set for `protocols`."""
    from fsspec.config import conf

    return {name: value for key in protocols for name, value in conf.get(key, {}).items()}


@dataclass(frozen=True)
class StorageOptions(Options):
    """Unset fields come from fsspec's configuration, and then from the standard AWS sources."""

    endpoint: str | None = make_option(
        None, lambda url, _: redact_endpoint(str(url)), "URL", "overrides AWS_ENDPOINT_URL"
    )
    profile: str | None = make_option(
        None, parse_text, "NAME", "AWS profile; overrides the AWS variables"
    )
    anonymous: bool = make_switch("send no credentials")
    requester_pays: bool = make_switch("accept the charges of a Requester Pays bucket")
    region: str | None = None
    # Access key id, secret key and session token.
    keys: tuple[str, str, str | None] | None = field(default=None, repr=False)
    # Seconds without data that fail one request.
    timeout: float = field(default_factory=lambda: _read_seconds("EDGEBOXES_STORE_TIMEOUT", 20))
    # Seconds for which a failing request is retried.
    retry_timeout: float = field(
        default_factory=lambda: _read_seconds("EDGEBOXES_STORE_PATIENCE", 120)
    )

    @classmethod
    def from_keywords(cls, side: str, keywords: Mapping[str, Any]) -> Self:
        """For the `source` or the `output`, from keywords such as `source_profile`."""
        return cls(**cls.select_keywords(keywords, f"{side}_")).with_environment()

    def with_environment(self) -> Self:
        """A copy that contains this process's S3 settings, for nodes that lack them.

        Its pickle may contain secrets: pass it in a task's arguments, and never store it.
        """
        options = self.with_fsspec_config()
        if options.profile:
            return options  # The profile may set its own endpoint, region and keys.
        getenv = os.environ.get
        key, secret = getenv("AWS_ACCESS_KEY_ID"), getenv("AWS_SECRET_ACCESS_KEY")
        keys = (key, secret, getenv("AWS_SESSION_TOKEN") or None) if key and secret else None
        return replace(
            options,
            endpoint=options.endpoint or get_environment_endpoint(),
            region=options.region or getenv("AWS_DEFAULT_REGION") or getenv("AWS_REGION") or None,
            keys=None if options.anonymous else options.keys or keys,
        )

    def with_fsspec_config(self) -> Self:
        """A copy whose unset fields have the values that s3fs would take from fsspec."""
        config = get_fsspec_config("s3", "s3a")
        if self.profile or not config:
            return self
        config = config.get("client_kwargs", {}) | config

        def get_value(*names: str) -> str | None:
            # fsspec parses variables as JSON, so a key of digits arrives as a number.
            return next((str(config[name]) for name in names if config.get(name)), None)

        def is_enabled(name: str) -> bool:
            return str(config.get(name)).lower() in ("true", "1")

        key = get_value("key", "username", "aws_access_key_id")
        secret = get_value("secret", "password", "aws_secret_access_key")
        keys = (key, secret, get_value("token", "aws_session_token")) if key and secret else None
        return replace(
            self,
            endpoint=self.endpoint or get_value("endpoint_url") or get_environment_endpoint(),
            profile=get_value("profile"),
            anonymous=self.anonymous or is_enabled("anon"),
            requester_pays=self.requester_pays or is_enabled("requester_pays"),
            region=self.region or get_value("region_name"),
            keys=self.keys or keys,
        )
