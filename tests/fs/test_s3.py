"""Faults, credentials and settings of S3."""

import json
import os
import pickle
import urllib.request
from datetime import UTC, datetime, timedelta

import fsspec
import pytest

from edgeboxes.fs import (
    ObjectError,
    PermanentStorageError,
    StorageError,
    StorageOptions,
    parse_location,
    s3,
)
from edgeboxes.fs.s3_client import get_connection
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY, sign_headers
from tests.support.scripted_server import Response, ScriptedServer, make_xml_error


@pytest.mark.parametrize("fault", ["503", "500", "drop", "drop-response", "hang"])
def test_every_operation_retries_through_one_fault(bucket, proxy, fault):
    directory = parse_location(bucket, StorageOptions(timeout=1))
    (directory / "first").write(b"")
    assert directory.has_conditional_writes()
    location = directory / "x"
    for method, operation, expected in [
        ("PUT", lambda: location.compare_and_swap(None, b"one"), True),
        ("PUT", lambda: location.compare_and_swap(b"one", b"two"), True),
        ("HEAD", lambda: location.stat().size, 3),
        ("GET", lambda: sorted(info.name for info in directory.walk()), ["first", "x"]),
        ("DELETE", lambda: location.delete() or location.exists(), False),
    ][: 1 if fault == "hang" else None]:
        rule = proxy.inject_fault(fault, method=method, times=1)
        assert operation() == expected and rule.hits == 1


@pytest.mark.slow
def test_read_retries_through_short_outage(bucket, proxy):
    location = parse_location(f"{bucket}/x", StorageOptions(retry_timeout=60))
    location.write(b"x")
    rule = proxy.start_outage(4)  # Longer than the timeout for a host that has never responded.
    assert pickle.loads(pickle.dumps(location)).read() == b"x"
    assert 3 < rule.hits < 15


def test_read_raises_storage_error_after_retry_timeout(bucket, proxy):
    proxy.inject_fault("503")
    with pytest.raises(StorageError, match=r"cannot read s3://.*/x: .*503 SlowDown") as caught:
        parse_location(f"{bucket}/x", StorageOptions(retry_timeout=0.5)).read()
    assert caught.value.exit_status == 1


def test_walk_raises_when_listing_is_truncated(bucket, proxy):
    directory = parse_location(bucket, StorageOptions(retry_timeout=0.2))
    (directory / "x").write(b"x")
    proxy.inject_fault("truncate")
    with pytest.raises(StorageError, match="cannot list"):
        list(directory.walk())


def test_read_raises_archived_for_glacier_object(bucket, s3_server):
    if s3_server.kind != "moto":
        pytest.skip("only moto has archive classes")
    s3_server.put_object(f"{bucket}/x", b"x", StorageClass="GLACIER")
    with pytest.raises(ObjectError) as caught:
        parse_location(f"{bucket}/x").read()
    assert caught.value.kind == "archived"


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (StorageOptions(profile="absent"), r"profile \(absent\) could not be found"),
        (StorageOptions(endpoint="127.0.0.1"), "Invalid endpoint"),
        (StorageOptions(), "no bucket 'absent'"),
    ],
)
def test_invalid_options_raise_one_line_error(bucket, access, message):
    with pytest.raises(PermanentStorageError, match=message) as caught:
        list(parse_location("s3://absent", access).walk())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("keys", [("wrong", SECRET_KEY, None), (ACCESS_KEY, "wrong", None)])
def test_invalid_credentials_raise_permanent_storage_error(minio_server, keys):
    location = (
        parse_location(
            minio_server.create_bucket(), StorageOptions(minio_server.endpoint, keys=keys)
        )
        / "x"
    )
    for operation in (
        location.read,
        location.exists,
        lambda: location.write(b""),
        lambda: [*location.walk()],
    ):
        with pytest.raises(PermanentStorageError, match="rejected the credentials") as caught:
            operation()
        assert SECRET_KEY not in str(caught.value) + repr(location)


def test_public_bucket_is_readable_without_credentials(minio_server):
    public, private = minio_server.create_bucket(), minio_server.create_bucket()
    minio_server.put_object(f"{public}/x", b"x")
    minio_server.client.put_bucket_policy(
        Bucket=public[5:],
        Policy='{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*", '
        f'"Action": "s3:GetObject", "Resource": "arn:aws:s3:::{public[5:]}/*"}}]}}',
    )
    assert parse_location(f"{public}/x", StorageOptions(minio_server.endpoint)).read() == b"x"
    anonymous = StorageOptions(minio_server.endpoint, anonymous=True, keys=("wrong", "wrong", None))
    assert parse_location(f"{public}/x", anonymous).read() == b"x"
    with pytest.raises(PermanentStorageError, match="found no AWS credentials"):
        list(parse_location(private, StorageOptions(minio_server.endpoint)).walk())


def test_profile_overrides_environment_endpoint(bucket, s3_server, tmp_path, monkeypatch):
    with FaultProxy(s3_server.endpoint) as other:
        (tmp_path / "config").write_text(
            f"[profile far]\nendpoint_url = {other.endpoint}\n"
            f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        parse_location(f"{bucket}/x", StorageOptions().with_environment()).write(b"x")
        assert (
            parse_location(f"{bucket}/x", StorageOptions(profile="far").with_environment()).read()
            == b"x"
        )
        assert [request.method for request in other.requests] == ["GET"]


def test_with_environment_carries_settings_through_pickle(bucket, monkeypatch):
    explicit = parse_location(f"{bucket}/x", StorageOptions(retry_timeout=0.1).with_environment())
    ambient = parse_location(f"{bucket}/x", StorageOptions(retry_timeout=0.1))
    explicit.write(b"x")
    ambient.read()
    assert SECRET_KEY.encode() not in pickle.dumps(ambient)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"] + "/elsewhere")
    assert pickle.loads(pickle.dumps(explicit)).read() == b"x"
    with pytest.raises(StorageError, match="this machine has no AWS credentials"):
        pickle.loads(pickle.dumps(ambient)).read()


@pytest.mark.parametrize(
    ("store", "conditional"),
    [("amazon", True), ("ceph", True), ("b2", False), ("ignores-conditions", False)],
)
def test_compare_and_swap_works_with_and_without_conditional_writes(
    bucket, proxy, store, conditional
):
    proxy.emulate_store(store)
    directory = parse_location(f"{bucket}/out")
    assert directory.has_conditional_writes() == conditional
    assert list(directory.walk()) == []
    location = directory / "x"
    assert location.compare_and_swap(None, b"one") and not location.compare_and_swap(None, b"two")
    assert location.compare_and_swap(b"one", b"two") and not location.compare_and_swap(
        b"one", b"three"
    )
    assert location.read() == b"two"


@pytest.mark.parametrize("store", ["amazon", "ceph"])
def test_compare_and_swap_fails_after_concurrent_write(bucket, proxy, s3_server, store):
    proxy.emulate_store(store)
    location = parse_location(f"{bucket}/x")
    assert location.compare_and_swap(None, b"old")
    proxy.on_request = lambda request: (
        request.method == "PUT" and s3_server.put_object(location.uri, b"results")
    )
    assert not location.compare_and_swap(b"old", b"lost")
    assert location.read() == b"results"


def test_conditional_write_probe_tolerates_lost_responses(bucket, proxy):
    rule = proxy.inject_fault("drop-response", method="PUT", every=2)
    assert parse_location(bucket).has_conditional_writes() and rule.hits >= 4


def exercise_every_operation(directory):
    location = directory / "x"
    assert location.compare_and_swap(None, b"one") and location.compare_and_swap(b"one", b"two")
    assert (location.read(), location.read(1, 2), location.stat().size) == (b"two", b"w", 3)
    assert [info.name for info in (*directory.walk(), *directory.list_children())] == ["x", "x"]
    location.delete()
    assert not location.exists()


def test_every_operation_works_on_directory_bucket(bucket, proxy, s3_server):
    name = bucket.removeprefix("s3://") + "--use1-az4--x-s3"
    # botocore would ask for a session of the server, which has none to give.
    urllib.request.urlopen(make_create_bucket_request(s3_server.endpoint, name)).close()
    proxy.emulate_store("directory-bucket")
    exercise_every_operation(parse_location(f"s3://{name}/out"))


def make_create_bucket_request(endpoint, name):
    headers = sign_headers("PUT", f"/{name}", {"Host": endpoint.removeprefix("http://")}, b"")
    return urllib.request.Request(f"{endpoint}/{name}", headers=headers, method="PUT")


def test_requester_pays_bucket_requires_the_option(bucket, proxy):
    proxy.emulate_store("requester-pays")
    with pytest.raises(PermanentStorageError, match="access denied"):
        list(parse_location(bucket).walk())
    exercise_every_operation(
        parse_location(
            bucket, StorageOptions.from_keywords("output", {"output_requester_pays": True})
        )
    )


def test_profile_without_endpoint_selects_amazon(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[profile amazon]\nregion = eu-west-1\naws_access_key_id = a\naws_secret_access_key = b\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_DEFAULT_REGION", "minio")
    connection = get_connection(StorageOptions(profile="amazon").with_environment())
    for client in (connection.get_list_client(), connection.get_object_clients().file_system.s3):
        assert client.meta.endpoint_url == "https://s3.eu-west-1.amazonaws.com"


def test_expiring_keys_are_renewed(minio_server, tmp_path, monkeypatch):
    def write_keys(secret):
        expiration = datetime.now(UTC) + timedelta(minutes=1)
        keys = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret, "Version": 1}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": expiration.isoformat()}))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    location = (
        parse_location(minio_server.create_bucket(), StorageOptions(minio_server.endpoint)) / "x"
    )
    write_keys(SECRET_KEY)
    location.write(b"x")
    assert location.read() == location.read() == b"x"
    write_keys("revoked")
    with pytest.raises(PermanentStorageError, match="rejected the credentials"):
        location.read()


def test_denial_shows_operation_and_service_message():
    denial = make_xml_error(
        403, "AccessDenied", "not authorized to perform: kms:Decrypt &amp; more"
    )
    responses = iter([denial, Response(200, b"x"), denial])
    with ScriptedServer(lambda _: next(responses)) as server:
        location = parse_location("s3://bucket/x", StorageOptions(server.url))
        message = r"GetObject 403 AccessDenied: not authorized to perform: kms:Decrypt & more"
        with pytest.raises(ObjectError, match=message):  # Through botocore.
            location.read()
        location.read()
        with pytest.raises(ObjectError, match=message):  # Through the direct GET.
            location.read()


def test_stat_shows_expired_token_although_head_has_no_body(bucket, proxy):
    proxy.inject_fault("expired")
    with pytest.raises(PermanentStorageError, match=r"credentials \(GetObject 400 ExpiredToken"):
        parse_location(f"{bucket}/x").stat()


def test_wrong_trust_policy_is_credential_error_for_every_operation(tmp_path, monkeypatch):
    body = (
        b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>Not authorized to perform "
        b"sts:AssumeRoleWithWebIdentity</Message></Error></ErrorResponse>"
    )
    (tmp_path / "token").write_text("token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/edgeboxes")
    with ScriptedServer(lambda _: Response(403, body)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        location = parse_location("s3://bucket/x")
        message = r"cannot obtain AWS credentials \(AssumeRoleWithWebIdentity 403 .* Not authorized"
        for operation in (location.read, location.stat, lambda: list(location.walk())):
            with pytest.raises(PermanentStorageError, match=message):
                operation()


@pytest.mark.parametrize("is_nested", [False, True])
def test_fsspec_configuration_supplies_keys_and_endpoint(minio_server, monkeypatch, is_nested):
    variables = {"FSSPEC_S3_KEY": ACCESS_KEY, "FSSPEC_S3_SECRET": SECRET_KEY}
    endpoint = {"endpoint_url": minio_server.endpoint}
    variables["FSSPEC_S3"] = json.dumps({"client_kwargs": endpoint} if is_nested else endpoint)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    fsspec.config.set_conf_env(fsspec.config.conf, variables)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"overridden-{is_nested}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "overridden-secret")
    bucket = minio_server.create_bucket()
    exercise_every_operation(parse_location(bucket))
    location = parse_location(bucket, StorageOptions().with_environment())
    monkeypatch.delitem(fsspec.config.conf, "s3")  # As on a worker.
    exercise_every_operation(location)


def test_access_point_arn_is_sent_to_access_point_host(monkeypatch):
    def respond(request):
        listing = b"<ListBucketResult><Contents><Key>a/x@2</Key></Contents></ListBucketResult>"
        return Response(200, listing if "list-type" in request.path else b"image")

    with ScriptedServer(respond) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "none")
        options = StorageOptions("http://localhost:1", keys=(ACCESS_KEY, SECRET_KEY, None))
        uri = "s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/photos/a"
        directory = parse_location(uri, options)
        assert directory.uri == uri and [info.name for info in directory.walk()] == ["x@2"]
        assert (directory / "x@2").read() == (directory / "x@2").read() == b"image"
    assert proxy.requests[-1].path == "http://photos-123456789012.localhost:1/a/x%402"
    assert all("/eu-west-1/s3/" in request.headers["Authorization"] for request in proxy.requests)


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "MIN_PART_BYTES", 5 << 20)  # The least that S3 allows.
    (tmp_path / "large").write_bytes(os.urandom(6 << 20))
    return tmp_path / "large"


def test_multipart_upload_retries_parts(bucket, proxy, large_file):
    rule = proxy.inject_fault("503", method="PUT", path="partNumber=2", times=1)
    parse_location(f"{bucket}/x").upload_file(large_file)
    assert parse_location(f"{bucket}/x").read() == large_file.read_bytes() and rule.hits == 1


def test_multipart_upload_succeeds_when_last_response_is_lost(bucket, proxy, large_file):
    proxy.inject_fault("drop-response", method="POST", path="uploadId", times=1)
    rule = proxy.inject_fault("missing", path="uploadId", method="POST")
    proxy.inject_fault("missing", path="uploadId", method="DELETE")
    parse_location(f"{bucket}/x").upload_file(large_file)
    assert parse_location(f"{bucket}/x").stat().size == 6 << 20 and rule.hits == 1


def test_failed_multipart_upload_is_aborted(bucket, proxy, s3_server, large_file):
    s3_server.put_object(f"{bucket}/x", b"old")
    proxy.inject_fault("forbidden", path="partNumber=2")
    with pytest.raises(PermanentStorageError, match="UploadPart 403"):
        parse_location(f"{bucket}/x").upload_file(large_file)
    assert parse_location(f"{bucket}/x").read() == b"old"
    assert "Uploads" not in s3_server.client.list_multipart_uploads(Bucket=bucket[5:])
