"""The files in infra/. Only the IAM policy is exercised here."""

import gzip
import json
import os
import re
import tomllib
from importlib.metadata import distribution, distributions
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import edgeboxes
from edgeboxes.fs import PermanentStorageError, parse_location
from edgeboxes.job.execution.local_ray import NEWEST_TRACED_VERSION
from tests.support.jobs import (
    PROJECT,
    assert_output_contains,
    put_images,
    require_programs,
    run_cli,
    run_process,
)
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY

INFRA = PROJECT / "infra"


def load_yaml(name):
    return yaml.safe_load((INFRA / name).read_text())


def parse_requirements(lines, extras=()):
    """Return the requirements that apply to this interpreter, by canonical name."""
    return {
        canonicalize_name(requirement.name): requirement
        for requirement in map(Requirement, lines)
        if not requirement.marker
        or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    }


def read_pinned_versions():
    return dict(line.split("==") for line in load_yaml("runtime-env.yaml")["pip"])


def test_runtime_environment_pins_every_dependency_of_the_job_within_its_range():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    pinned_versions = read_pinned_versions()
    for name, requirement in parse_requirements(project["dependencies"]).items():
        if name not in {"ray", "psutil", "pyyaml", "jinja2", "matplotlib"}:  # Ray's, or unused.
            assert pinned_versions[name] in requirement.specifier


def test_runtime_environment_pins_indirect_dependencies_that_ray_lacks():
    def list_dependencies(name, extras=()):
        return parse_requirements(distribution(name).requires or [], extras)

    ray_dependencies, pending = set(), [Requirement("ray[default]")]
    while pending:
        requirement = pending.pop()
        dependencies = list_dependencies(requirement.name, requirement.extras)
        pending += [dependencies[name] for name in dependencies.keys() - ray_dependencies]
        ray_dependencies.update(dependencies)

    pinned_versions = read_pinned_versions()
    installed = {(canonicalize_name(each.name), each.version) for each in distributions()}
    # Another version may have other dependencies. .ci/run installs the pinned ones.
    checked_names = [name for name, _ in installed & pinned_versions.items()]
    if not checked_names:
        pytest.skip("no pinned version is installed")
    dependencies = {dependency for name in checked_names for dependency in list_dependencies(name)}
    assert dependencies - ray_dependencies - pinned_versions.keys() == set()


def test_container_images_have_newest_traced_ray_and_this_release():
    texts = "".join(path.read_text() for path in INFRA.iterdir())
    versions = re.findall(r'(?:rayproject/ray:|rayVersion: ")(\d+)\.(\d+)', texts)
    assert versions == [tuple(map(str, NEWEST_TRACED_VERSION))] * 3
    assert set(re.findall(r"/edgeboxes:(\S+)", texts)) == {edgeboxes.__version__}


def test_rayjob_runs_only_workers_on_spot_nodes():
    job = load_yaml("rayjob.yaml")["spec"]
    for pod in (job["submitterPodTemplate"], job["rayClusterSpec"]["headGroupSpec"]["template"]):
        assert list(pod["spec"]["nodeSelector"].values()) == ["ON_DEMAND"]


def test_aws_cluster_config_is_valid_and_exposes_no_dashboard():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load_yaml("aws-cluster.yaml"))  # With Ray's defaults filled in.
    validate_config(config)
    assert "0.0.0.0" not in json.dumps(config)
    assert "security_group" not in config["provider"]
    for node_type in config["available_node_types"].values():
        assert "ubuntu-24.04" in node_type["node_config"]["ImageId"]


def forbid_unknown_fields(schema):
    """Return `schema`, rejecting unknown fields, which Kubernetes would drop or reject."""
    if "items" in schema:
        return schema | {"items": forbid_unknown_fields(schema["items"])}
    if "properties" in schema:
        properties = {
            name: forbid_unknown_fields(part) for name, part in schema["properties"].items()
        }
        return schema | {"properties": properties, "additionalProperties": False}
    return schema


def test_rayjob_matches_kuberay_schema():
    if not (path := os.environ.get("EDGEBOXES_TEST_RAYJOB_CRD")):
        pytest.skip("EDGEBOXES_TEST_RAYJOB_CRD does not name KubeRay's RayJob CRD, gzipped")
    job, crd = load_yaml("rayjob.yaml"), yaml.safe_load(gzip.decompress(Path(path).read_bytes()))
    schemas = {
        f"{crd['spec']['group']}/{release['name']}": release["schema"]["openAPIV3Schema"]
        for release in crd["spec"]["versions"]
    }
    assert job["kind"] == crd["spec"]["names"]["kind"]
    jsonschema.validate(job, forbid_unknown_fields(schemas[job["apiVersion"]]))


@pytest.mark.slow
def test_iam_policy_allows_run_update_and_repair_and_nothing_else(minio_server, monkeypatch):
    require_programs("mc")
    for name, value in minio_server.get_environment().items():
        monkeypatch.setenv(name, value)
    for bucket in ("my-images", "my-proposals"):
        minio_server.client.create_bucket(Bucket=bucket)
    source, output = "s3://my-images/photos", "s3://my-proposals/photos"
    images = put_images(source, 4)

    user, secret = "the-job", "the-jobs-secret"
    admin = minio_server.endpoint.replace("//", f"//{ACCESS_KEY}:{SECRET_KEY}@")
    for arguments in (
        ("user", "add", "here", user, secret),
        ("policy", "create", "here", "edgeboxes", INFRA / "iam-policy.json"),
        ("policy", "attach", "here", "edgeboxes", "--user", user),
    ):
        run_process("mc", "admin", *arguments, env={"MC_HOST_here": admin})
    job_credentials = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": secret}

    run_cli("run", source, output, env=job_credentials)
    images |= put_images(source, 1, start=4)
    shard = next((parse_location(output) / "shards").walk())
    (parse_location(output) / "shards" / shard.name).write(b"damaged")
    run_cli("verify", output, env=job_credentials, status=1)
    assert "Computed 2 images" in run_cli("run", source, output, env=job_credentials)
    assert_output_contains(output, images)

    for name, value in job_credentials.items():
        monkeypatch.setenv(name, value)
    for forbidden in (
        lambda: parse_location(f"{source}/0000.jpg").write(b""),
        parse_location(f"{source}/0000.jpg").delete,
        lambda: parse_location("s3://my-proposals/other").write(b""),
        parse_location(f"{output}/manifest.json").delete,
    ):
        with pytest.raises(PermanentStorageError, match="access denied"):
            forbidden()
