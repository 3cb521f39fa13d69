"""A store in S3, served by a local mock."""

import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from moto.server import ThreadedMotoServer
from support.paths import SAMPLES
from support.projects import SampleProject, sample_entry

from kernelgate.records.baseline import Entry, Source
from kernelgate.records.measurement import Measurement, Summary
from kernelgate.records.run import Environment
from kernelgate.store.baselines import BaselineFiles

QUICKLY = ("correctness", "--quick", "--workers", "0")


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/runs", method="PUT")).close()
    # With keys given, and this switch, the client asks no metadata service for any.
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    yield keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    server.stop()


def test_concurrent_runs_and_an_import_meet_in_one_bucket(s3, tmp_path):
    projects = [SampleProject(tmp_path / name, sample_entry(name, "double")) for name in ("one", "other")]
    variables = s3 | {"KERNELGATE_STORE": "s3://runs/team"}
    with ThreadPoolExecutor() as threads:
        imported = threads.submit(projects[0].run_verbatim, "import", SAMPLES / "liger.csv", **variables)
        runs = list(threads.map(lambda project: project.kernelgate(*QUICKLY, **variables), projects))
    assert [imported.result().returncode, *(run.code for run in runs)] == [0, 0, 0]
    assert not (tmp_path / "one/.kernelgate/history").exists()

    site = projects[0].run_verbatim("dashboard", **variables)
    assert site.returncode == 0, site
    page = (tmp_path / "one/.kernelgate/dashboard/index.html").read_text()
    assert all(text in page for text in ("one/n:100", "other/n:100", "liger-csv"))


def test_a_store_that_refuses_a_run_is_undecided_and_the_run_is_kept(s3, tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "double"))
    finished = project.kernelgate(*QUICKLY, "--store", "s3://no-such-bucket/team", **s3)
    assert (finished.code, len(list((tmp_path / ".kernelgate/history").iterdir()))) == (3, 1)
    assert "cannot be written" in finished.stderr


def test_a_store_that_is_silent_costs_seconds_once_and_is_named(s3, tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "double"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = s3 | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        started = time.monotonic()
        finished = project.kernelgate(*QUICKLY, "--store", "s3://runs/team", "--target", "sm_90", **variables)
    assert time.monotonic() - started < 60
    assert (finished.code, finished.run["verdict"]) == (3, "pass")
    assert any("s3://runs/team: the store did not answer within 10 s" in note for note in finished.run["notes"])
    [kept] = (tmp_path / ".kernelgate/history").iterdir()
    assert not kept.name.endswith(".auto.json")


def test_a_bucket_that_does_not_exist_is_not_taken_for_an_empty_one(s3, tmp_path):
    site = SampleProject(tmp_path, "").run_verbatim("dashboard", "--store", "s3://no-such-bucket/team", **s3)
    assert (site.returncode, "does not exist" in site.stderr) == (2, True), site


def test_an_unknown_kind_of_store_is_refused_without_its_password(tmp_path):
    finished = SampleProject(tmp_path, sample_entry("a", "double")).kernelgate(
        *QUICKLY, "--store", "nosuch://me:hunter2@x/y"
    )
    assert (finished.code, "hunter2" in finished.stderr, "nosuch" in finished.stderr) == (2, False, True)


def test_runs_that_accept_at_once_lose_no_case(tmp_path):
    entry = Entry("a", Source(None, "2026-01-01", "", {}), Measurement({"wall_us": Summary.exactly(1)}))
    cpu = Environment("cpu", "cpu", "host-clock")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: BaselineFiles(tmp_path, cpu).merge({f"a/n:{n}": entry}, [], n % 2), range(40)))
    assert len(BaselineFiles(tmp_path, cpu).load()) == 40
