import importlib.metadata
import json

import jsonschema
import kubernetes_validate
import yaml
from projects import REPOSITORY


def read(name):
    return yaml.safe_load((REPOSITORY / "ci/clusters" / name).read_text())


def test_the_cluster_file_fits_rays_schema():
    schema = importlib.metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    assert list(jsonschema.Draft7Validator(json.loads(schema.read_text())).iter_errors(read("ray-cluster.yaml"))) == []


def test_the_ray_jobs_pods_fit_the_kubernetes_schema():
    cluster = read("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["rayVersion"] == importlib.metadata.version("ray")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.35", strict=True)
