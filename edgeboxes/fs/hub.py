"""Repositories on the Hugging Face Hub.

The Hub allows few API calls but many downloads. `HfFileSystem` lists a file's directory before it
reads the file, once for each thread. So it only lists here, and a read is one plain GET.
"""

import os
import threading
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import fsspec

from edgeboxes.fs.errors import ObjectError
from edgeboxes.fs.http import fetch_url
from edgeboxes.fs.location import Blob, parse_version_size
from edgeboxes.fs.redaction import register_secrets
from edgeboxes.fs.remote import RemoteLocation

# Seconds for which `stat` may answer from the last listing of a directory.
LISTING_TTL = 30


class _HubClient:
    """One `HfFileSystem` for all threads of a process, so that they share its caches."""

    def __init__(self) -> None:
        self._file_system = fsspec.filesystem("hf", skip_instance_cache=True)
        self._lock = threading.Lock()
        self._expiry_time = time.monotonic() + LISTING_TTL

    def list_entries(self, path: str) -> list[dict[str, Any]]:
        with self._lock:
            return self._file_system.ls(path, detail=True, refresh=True)

    def get_details(self, path: str) -> dict[str, Any]:
        with self._lock:
            if time.monotonic() < self._expiry_time:
                return self._file_system.info(path)
            self._file_system.invalidate_cache()
            try:
                return self._file_system.info(path)
            finally:  # Listing a large directory may itself take longer than the TTL.
                self._expiry_time = time.monotonic() + LISTING_TTL

    def get_download_url(self, path: str) -> str:
        from huggingface_hub import hf_hub_url  # An optional dependency.

        with self._lock:  # The first call for a repository checks that it exists.
            resolved = self._file_system.resolve_path(path)
        endpoint = self._file_system.endpoint
        if hasattr(resolved, "bucket_id"):
            return f"{endpoint}/buckets/{resolved.bucket_id}/resolve/{quote(resolved.path)}"
        return hf_hub_url(
            resolved.repo_id,
            resolved.path_in_repo,
            repo_type=resolved.repo_type,
            revision=resolved.revision,
            endpoint=endpoint,
        )

    def make_headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers(token=self._file_system.token)
        register_secrets(headers.get("authorization", "").removeprefix("Bearer "))
        return headers


@lru_cache(maxsize=1)
def _create_client(pid: int) -> _HubClient:
    return _HubClient()


_client_lock = threading.Lock()


def _get_client() -> _HubClient:
    with _client_lock:
        return _create_client(os.getpid())


@dataclass(frozen=True)
class HubLocation(RemoteLocation):
    def _list_entries(self) -> list[dict[str, Any]]:
        return _get_client().list_entries(self.path)

    def _get_details(self) -> dict[str, Any]:
        return _get_client().get_details(self.path)

    def _download(self, start: int, stop: int | None, limit: int | None) -> Blob | None:
        def send() -> Blob | None:
            client, timeout = _get_client(), self.remote.options.timeout
            url = client.get_download_url(self.path)
            return fetch_url(url, client.make_headers(), start, stop, limit, timeout)

        return self._request("read", send)

    def _fetch(
        self, start: int, stop: int | None, limit: int | None, listed_version: str = ""
    ) -> Blob | None:
        # A download's ETag is not the listing's for a file in LFS, so only the size is compared.
        blob = self._download(start, stop, limit)
        if blob is None:
            return None
        is_current = parse_version_size(listed_version) == blob.size
        return blob._replace(version=listed_version if is_current else self.stat().version)

    def read(self, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        """Makes no API call, and so detects a change of `version` only by the size."""
        blob = self._download(start, stop, None) if stop is None or start < stop else None
        if blob and version is not None and blob.size != parse_version_size(version):
            raise ObjectError("changed", f"{self} changed while it was being read")
        return blob.data if blob else b""
