"""Tracks the Ray cluster that this process has joined: its nodes, their GPUs, and whether its head still answers."""

import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ... import backends
from ...backends import DeviceKind
from ...errors import ClusterLost, InfrastructureError
from ...records.case import Device
from ...records.node import Node, NodeFacts
from . import node as on_node

MODEL_RESOURCE = "accelerator_type:"
POLL_SECONDS = 0.25
# Ray ends a driver by itself after a minute without the head, with an exit code that would blame a kernel.
_LOST_AFTER_SECONDS = 10
# A sized model is a GPU model with the size of its memory, as in A100-80G.
_SIZED_MODEL = re.compile(r".+-\d+G")
_SIZE_QUERY_SECONDS = 30

ray.cloudpickle.register_pickle_by_value(on_node)


class Cluster:
    """The Ray cluster that this process is connected to."""

    def __init__(self, head: tuple[str, int], variables: Mapping[str, str], is_embedded: bool) -> None:
        """Store the head's host and port. `variables` are environment variables for the cluster's worker processes."""
        self.variables = variables
        self.is_embedded = is_embedded
        self.is_lost = False
        self.nodes: list[Node] = []
        self._head = head
        self._closed = threading.Event()
        self._sized_model_by_node: dict[str, str] = {}

    def start_monitoring(self) -> None:
        """List the nodes, and start the threads that keep `nodes` and `is_lost` up to date."""
        self.nodes = _list_alive_nodes()
        for monitor in (self._monitor_head, self._monitor_nodes):
            threading.Thread(target=monitor, daemon=True).start()

    def close(self) -> None:
        """Stop the threads that monitor the cluster."""
        self._closed.set()

    def require_alive(self) -> None:
        """Raise ClusterLost if the cluster's head has stopped answering."""
        if self.is_lost:
            raise ClusterLost(f"the Ray cluster was lost: its head has not answered for {_LOST_AFTER_SECONDS} s")

    def choose_device_and_models(
        self, device: Device | None, wanted: Sequence[str], wait: float
    ) -> tuple[DeviceKind, list[str | None]]:
        """Return the kind of device to use, and the GPU models to run on in turn. A model of None means no GPU.

        `wanted` are the values of `--gpu`, which may include "all". Without any, the commonest model is chosen.
        `device` is the kind that the user asked for, if any, and `wait` is how many seconds to wait for missing GPUs.
        """
        named = [self._normalise_model_name(name) for name in wanted if name.lower() != "all"]
        kind = backends.device_kinds()[device] if device else None
        uses_gpu = kind.needs_gpu if kind else self._has_gpu(None)
        if not wanted and not uses_gpu:
            return kind or backends.host_kind(), [None]
        self._wait_for_gpus(named or [None], 0 if self.is_embedded else wait)
        if not wanted:
            [(commonest, _)] = self._count_gpus_by_model().most_common(1)
            models = [commonest]
        elif len(named) < len(wanted):  # "all" was among them
            models = sorted(self._count_gpus_by_model())
        else:
            models = list(dict.fromkeys(named))
        return kind or backends.kind_for_gpu_model(models[0]), [*models]

    def find_nodes(self, model: str | None) -> list[Node]:
        """Return the nodes that have GPUs of a model, or with None, the nodes that can run cases on their CPUs."""
        if model is None:
            return [node for node in self.nodes if node.cpus]
        nodes = [node for node in self.nodes if node.gpus]
        sized_models = self._query_sized_models(nodes) if _SIZED_MODEL.fullmatch(model) else {}
        return [node for node in nodes if model in (node.model, sized_models.get(node.id))]

    def query_nodes(self, nodes: Sequence[Node], wait: float) -> dict[Node, NodeFacts | str]:
        """Ask each node for its versions, GPUs and free space. A node that does not answer maps to the reason."""
        describe = ray.remote(num_cpus=0, max_retries=0)(on_node.describe_node)
        pending = {
            node: describe.options(scheduling_strategy=pin_to_node(node)).remote(get_gpu_listing_commands())
            for node in nodes
        }
        deadline = time.monotonic() + wait
        answers: dict[Node, NodeFacts | str] = {}
        for node, object_ref in pending.items():
            try:
                answers[node] = NodeFacts(**self.wait_for_result(object_ref, deadline))
            except (TimeoutError, ray.exceptions.RayError) as error:
                cause = str(error).strip() or f"waited {wait:g} s"
                answers[node] = f"it does not answer: {cause}"
        return answers

    def wait_for_result(self, object_ref: Any, deadline: float = float("inf")) -> Any:
        """Return the result of a Ray call. Raise at the deadline, or if the cluster is lost, which `ray.get` misses."""
        while True:
            self.require_alive()
            try:
                return ray.get(object_ref, timeout=2 * POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                if time.monotonic() > deadline:
                    raise TimeoutError from None

    def _has_gpu(self, model: str | None) -> bool:
        """Return whether some node has a GPU of a model, or with None, of any model."""
        if model:
            return bool(self.find_nodes(model))
        return any(node.gpus for node in self.nodes)

    def _count_gpus_by_model(self) -> Counter[str]:
        """Count the cluster's GPUs of each model. Unlike Ray, count a model's memory sizes apart if it has several."""
        counts: Counter[str] = Counter()
        for model in dict.fromkeys(node.model for node in self.nodes if node.gpus):
            nodes = self.find_nodes(model)
            sized_models = self._query_sized_models(nodes) if len(nodes) > 1 else {}
            names = {sized_models.get(node.id, model) for node in nodes}
            has_several_sizes = len(names) > 1 and model not in names
            for node in nodes:
                counts[sized_models[node.id] if has_several_sizes else model] += node.gpus
        return counts

    def _query_sized_models(self, nodes: Sequence[Node]) -> dict[str, str]:
        """Return, by node id, the GPU model with its memory size, as in A100-80G. Each node is asked only once."""
        unknown = [node for node in nodes if node.id not in self._sized_model_by_node]
        for node, facts in self.query_nodes(unknown, _SIZE_QUERY_SECONDS).items():
            size = re.search(r"(\d+)GB", " ".join(facts.cards)) if isinstance(facts, NodeFacts) else None
            self._sized_model_by_node[node.id] = f"{node.model}-{size[1]}G" if size else node.model
        return self._sized_model_by_node

    def _normalise_model_name(self, name: str) -> str:
        """Return a GPU model's name as Ray spells it: H100 for `h100`, and A100-80G for `a100-80gb`."""
        for node in self.nodes:
            if node.model.lower() == name.lower():
                return node.model
        return re.sub(r"(-\d+G)B$", r"\1", name.upper())

    def _wait_for_gpus(self, models: Sequence[str | None], wait: float) -> None:
        """Wait until the cluster has a GPU of each model, where None is any model. Raise after `wait` seconds."""

        def list_missing_models() -> list[str | None]:
            """Return the wanted models of which the cluster has no GPU at the moment."""
            return [model for model in models if not self._has_gpu(model)]

        # An autoscaler adds a node only for a request that is waiting.
        empty_task = ray.remote(num_cpus=0, num_gpus=1, max_retries=0)(lambda: None)
        scale_up_requests = []
        if wait:
            for model in list_missing_models():
                resources = {MODEL_RESOURCE + model: 0.001} if model else {}
                scale_up_requests.append(empty_task.options(resources=resources).remote())
        deadline = time.monotonic() + wait
        while list_missing_models() and time.monotonic() < deadline:
            self.require_alive()
            time.sleep(POLL_SECONDS)
        for request in scale_up_requests:
            ray.cancel(request)
        if missing := list_missing_models():
            raise InfrastructureError(self._describe_missing_gpus(missing, wait))

    def _describe_missing_gpus(self, missing: Sequence[str | None], wait: float) -> str:
        """Return the message that names the GPU models which the cluster lacks, and those which it has."""
        names = {self._sized_model_by_node.get(node.id, node.model) for node in self.nodes if node.gpus}
        available = ", ".join(sorted(name or "an unnamed model" for name in names))
        advice = f"it has {available}" if available else "use --device cpu to go without"
        wanted = " and no ".join(f"{model} GPU" if model else "GPU" for model in missing)
        waited = f" within {wait:g} s" if wait else ""
        return f"Ray finds no {wanted}{waited}; {advice}"

    def _monitor_head(self) -> None:
        """Connect to the head once a second until closed, and set `is_lost` when it has not answered for too long."""
        last_reached = time.monotonic()
        while not self._closed.wait(1):
            try:
                socket.create_connection(self._head, 2).close()
                last_reached = time.monotonic()
            except OSError:
                self.is_lost = time.monotonic() - last_reached > _LOST_AFTER_SECONDS

    def _monitor_nodes(self) -> None:
        """Refresh the list of live nodes until closed. An embedded Ray's one node never changes."""
        while not self.is_embedded and not self._closed.wait(2 * POLL_SECONDS):
            try:
                self.nodes = _list_alive_nodes()
            except Exception:  # `_monitor_head` decides whether the head is gone
                continue


def get_gpu_listing_commands() -> list[list[str]]:
    """Return, for each kind of GPU, the command line that lists a machine's cards."""
    return [list(kind.inventory_command) for kind in backends.device_kinds().values() if kind.inventory_command]


def pin_to_node(node: Node) -> Any:
    """Return the Ray scheduling strategy that runs a task or an actor on this node and no other."""
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def _list_alive_nodes() -> list[Node]:
    """Ask Ray for the cluster's live nodes, and return them sorted by id."""
    return [
        Node(
            id=node["NodeID"],
            name=f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})",
            cpus=node["Resources"].get("CPU", 0),
            gpus=int(node["Resources"].get("GPU", 0)),
            model=_parse_gpu_model(node["Resources"]),
        )
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


def _parse_gpu_model(resources: Mapping[str, float]) -> str:
    """Return the GPU model that a node's Ray resources name, or "" if they name none."""
    labels = (name.removeprefix(MODEL_RESOURCE) for name in resources if name.startswith(MODEL_RESOURCE))
    return min(labels, key=len, default="")  # a node may be labelled with its size as well
