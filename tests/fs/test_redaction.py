"""Secrets are removed from URLs and from messages."""

import pytest

from edgeboxes.fs import StorageError, StorageOptions, parse_location, redact_secrets, redact_url
from edgeboxes.fs.redaction import register_secrets


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://me:123/x@host/a.jpg", "http://host/a.jpg"),
        ("https://jo.doe:1234/x/y@example.com:8443/a@2x.jpg", "https://example.com:8443/a@2x.jpg"),
        ("http://me@example.com:12?x@127.0.0.1:1/a.jpg?sig=x", "http://127.0.0.1:1/a.jpg"),
        ("ftp://me:99999#x@example.com", "ftp://example.com"),
        ("http://me:123/@[::1]/a.jpg", "http://[::1]/a.jpg"),
        ("http://host:123/a.jpg?from=me@example.com", "http://host:123/a.jpg"),
        ("//me:x@host/b.jpg?sig=x", "//host/b.jpg"),
        (r"https:\/\/host\/b.jpg?sig=x", "https://host/b.jpg"),
    ],
)
def test_redact_url_removes_password_and_query(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize(
    "url",
    [
        "http://host:123/a@2x.jpg",
        "http://host:123/icons@2x/a.jpg",
        "http://host:9000/me@example.com/a.jpg",
        "http://127.0.0.1:41234/me@example.com/a.jpg",
        "http://localhost:41234/me@example.com/a.jpg",
        "http://cdn.example.com:123/me@example.com/a.jpg",
        "hf://datasets/org/name@main/a.jpg",
        "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/photos/me@example.com/a.jpg",
        "//server/share/#1.jpg",
    ],
)
def test_redact_url_keeps_at_sign_in_path(url):
    assert redact_url(url) == url


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("403, url='https://host/a.jpg?x=hush'", "403, url='https://host/a.jpg'"),
        ("via http://me:hush@proxy:3128: refused", "via http://proxy:3128: refused"),
        ("(//host/a?x=hush) or ftp://hush@host/b.", "(//host/a) or ftp://host/b."),
        ("GET /a b?n=1&X-Amz-Signature=hush failed", "GET /a b?n=1&X-Amz-Signature=*** failed"),
        ("s3://bucket/what?.jpg and http://host/a#1", "s3://bucket/what?.jpg and http://host/a#1"),
    ],
)
def test_redact_secrets_redacts_urls_in_text(text, expected):
    assert redact_secrets(text) == expected


def test_redact_secrets_removes_environment_and_registered_values(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "first/line+1\nsecond-line\n")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "/var/run/token")
    register_secrets("registered-value", None)
    text = r"b'first/line+1\nsecond-line\n' first%2Fline%2B1 registered-value /var/run/token"
    assert redact_secrets(text) == r"b'***\n***\n' *** *** /var/run/token"


def test_rejected_header_value_is_not_shown(bucket):
    options = StorageOptions(keys=("id", "secret", "hush-token\nhush-more"), retry_timeout=0.01)
    location = parse_location(f"{bucket}/x", options)
    for operation in (location.read, lambda: list(location.walk()), lambda: location.write(b"")):
        with pytest.raises(StorageError, match=r"(?i)header") as caught:
            operation()
        assert "hush" not in str(caught.value)
