"""Connections to S3: boto3 resolves the credentials and lists, and s3fs reads and writes."""

import os
import threading
from typing import Any, NamedTuple

import boto3
import botocore.session
from aiobotocore.session import AioSession
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from s3fs import S3FileSystem

from edgeboxes.fs.options import StorageOptions, get_environment_endpoint, get_fsspec_config
from edgeboxes.fs.redaction import register_secrets
from edgeboxes.fs.s3_get import DirectGetter
from edgeboxes.fs.urls import redact_endpoint

MAX_CONNECTIONS = 32
# A process that changes one of these gets a new connection.
AWS_VARIABLES = [
    f"AWS_{name}"
    for name in (
        *("ENDPOINT_URL", "ENDPOINT_URL_S3", "PROFILE", "DEFAULT_REGION", "CONFIG_FILE"),
        *("SHARED_CREDENTIALS_FILE", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"),
    )
]


class ObjectClients(NamedTuple):
    """The clients for one set of keys."""

    keys: ReadOnlyCredentials | None
    file_system: S3FileSystem
    getter: DirectGetter


class Connection:
    """One process's clients for one `StorageOptions`. Creating it sends no request to S3."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options = options.with_fsspec_config()
        core_session = botocore.session.Session(profile=options.profile)
        profile = core_session.get_scoped_config()
        services = core_session.full_config.get("services", {}).get(profile.get("services"), {})
        endpoint = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
        region = options.region
        if options.profile:
            # The AWS variables may be meant for the job's other side.
            region = region or profile.get("region")
            core_session.set_config_variable("ignore_configured_endpoint_urls", not endpoint)
        elif core_session.get_config_variable("ignore_configured_endpoint_urls"):
            endpoint = None
        else:
            endpoint = get_environment_endpoint() or endpoint
        self._endpoint_url = options.endpoint or (redact_endpoint(endpoint) if endpoint else None)
        key, secret, token = options.keys or (None, None, None)
        self._session = boto3.Session(key, secret, token, region, botocore_session=core_session)
        self.credentials = None if options.anonymous else self._session.get_credentials()
        fsspec_config = get_fsspec_config("s3", "s3a")
        self._verify = fsspec_config.get("client_kwargs", {}).get("verify")
        self._config = fsspec_config.get("config_kwargs", {}) | {
            "connect_timeout": min(options.timeout, 10),
            "read_timeout": options.timeout,
            "retries": {"total_max_attempts": 1},
            "parameter_validation": False,
            "max_pool_connections": MAX_CONNECTIONS,
            "ignore_configured_endpoint_urls": True,
            # Many S3-compatible servers lack the newer checksums.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }
        self.requester_pays = options.requester_pays
        self._lock = threading.Lock()
        self._object_clients: ObjectClients | None = None
        self._list_client: Any = None

    def _get_keys(self) -> ReadOnlyCredentials | None:
        """The current keys, which boto3 renews before they expire."""
        if not self.credentials:
            return None
        keys = self.credentials.get_frozen_credentials()
        register_secrets(keys.secret_key, keys.token)
        return keys

    def get_object_clients(self) -> ObjectClients:
        keys = self._get_keys()
        with self._lock:
            if self._object_clients is None or self._object_clients.keys != keys:
                key, secret, token = keys[:3] if keys else (None, None, None)
                # fsspec fills every omitted argument from its configuration.
                file_system = S3FileSystem(
                    anon=not keys,
                    key=key,
                    secret=secret,
                    token=token,
                    username=None,
                    password=None,
                    session=AioSession(profile=self._options.profile),
                    endpoint_url=self._endpoint_url,
                    client_kwargs={
                        "region_name": self._session.region_name,
                        "verify": self._verify,
                    },
                    config_kwargs=self._config,
                    requester_pays=self.requester_pays,
                    skip_instance_cache=True,
                )
                file_system.retries = 1  # `call_with_retries` also covers a truncated body.
                getter = DirectGetter(file_system, keys)
                self._object_clients = ObjectClients(keys, file_system, getter)
            return self._object_clients

    def get_list_client(self) -> Any:
        """A boto3 client whose ListObjectsV2 returns the response unparsed, as `Xml`."""
        self._get_keys()  # Registers them for redaction.
        with self._lock:
            if self._list_client is None:
                signature = {} if self.credentials else {"signature_version": UNSIGNED}
                client = self._session.client(
                    "s3",
                    endpoint_url=self._endpoint_url,
                    verify=self._verify,
                    config=Config(**self._config | signature),
                )
                client.meta.events.register("before-parse.s3.ListObjectsV2", _keep_raw_xml)
                self._list_client = client
            return self._list_client


def _keep_raw_xml(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """botocore's parser is most of the cost of listing, so `s3_listing` parses the XML itself."""
    if response_dict["status_code"] == 200:
        customized_response_dict["Xml"] = response_dict["body"]
        response_dict["body"] = b"<ListBucketResult/>"


# Keyed by process id. A forked child keeps its parent's entries, since dropping them would close
# sockets that the parent still uses.
_connections: dict[tuple[Any, ...], Connection] = {}
_locks: dict[int, threading.Lock] = {}


def get_connection(options: StorageOptions, needs_credentials: bool = False) -> Connection:
    """This process's connection. With `needs_credentials`, one that has none is created again."""
    key = (os.getpid(), options, *map(os.environ.get, AWS_VARIABLES))
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _connections or (needs_credentials and not _connections[key].credentials):
            _connections[key] = Connection(options)
        return _connections[key]
