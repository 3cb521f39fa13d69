"""The files that describe Ray clusters."""

import importlib.metadata
import json
import shlex

import jsonschema
import kubernetes_validate
import yaml
from support.paths import REPOSITORY

from kernelgate import cli


def table(required, **optional):
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


# The part of KubeRay's ray.io/v1 RayJob that the file uses.
TEXT, COUNT, SWITCH = ({"type": name} for name in ("string", "integer", "boolean"))
GROUP = {"rayStartParams": {"type": "object", "additionalProperties": TEXT}, "template": {"type": "object"}}
WORKERS = table(GROUP | {"groupName": TEXT, "minReplicas": COUNT, "maxReplicas": COUNT}, replicas=COUNT)
CLUSTER = table(
    {"headGroupSpec": table(GROUP)},
    workerGroupSpecs={"type": "array", "items": WORKERS},
    rayVersion=TEXT,
    enableInTreeAutoscaling=SWITCH,
    authOptions=table({"mode": {"enum": ["disabled", "token"]}}),
)
JOB = table({}, entrypoint=TEXT, rayClusterSpec=CLUSTER, shutdownAfterJobFinishes=SWITCH, activeDeadlineSeconds=COUNT)
RAY_JOB = table(
    {"apiVersion": {"const": "ray.io/v1"}, "kind": {"const": "RayJob"}, "metadata": table({"name": TEXT}), "spec": JOB}
)


def read(name):
    return yaml.safe_load((REPOSITORY / "ci/clusters" / name).read_text())


def test_the_cluster_file_fits_rays_schema():
    schema = importlib.metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    assert list(jsonschema.Draft7Validator(json.loads(schema.read_text())).iter_errors(read("ray-cluster.yaml"))) == []


def test_the_ray_job_fits_kuberays_fields_and_runs_a_valid_command():
    job = read("rayjob.yaml")
    jsonschema.validate(job, RAY_JOB)
    program, *words = shlex.split(job["spec"]["entrypoint"])
    assert (program, cli._build_parser().parse_args(words).command) == ("kernelgate", "perf")


def test_the_ray_jobs_pods_fit_the_kubernetes_schema():
    cluster = read("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["rayVersion"] == importlib.metadata.version("ray")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.35", strict=True)


def test_each_node_type_names_its_image_since_rays_own_is_too_old_for_torch():
    assert all(it["node_config"]["ImageId"] for it in read("ray-cluster.yaml")["available_node_types"].values())
