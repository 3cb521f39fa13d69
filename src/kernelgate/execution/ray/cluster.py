"""The Ray cluster that this process has joined: its nodes, what they have, and whether it is still there."""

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
from ...records.node import Facts, Node
from . import node as on_node

MODEL_RESOURCE = "accelerator_type:"
POLL_SECONDS = 0.25
# Ray ends a driver by itself after a minute without the head, with an exit code that would blame a kernel.
_LOST_AFTER_SECONDS = 10

ray.cloudpickle.register_pickle_by_value(on_node)


class Cluster:
    def __init__(self, head: tuple[str, int], variables: Mapping[str, str], is_embedded: bool) -> None:
        """Start watching the cluster. `variables` are for its worker processes."""
        self.variables, self.is_embedded = variables, is_embedded
        self._head, self._reached = head, time.monotonic()
        self._closed = threading.Event()
        self.is_lost = False
        self.nodes = _alive_nodes()
        for watch in (self._watch_head, self._watch_nodes):
            threading.Thread(target=watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def require_alive(self) -> None:
        if self.is_lost:
            raise ClusterLost(f"the Ray cluster was lost: its head has not answered for {_LOST_AFTER_SECONDS} s")

    def resolve(self, device: Device | None, wanted: Sequence[str], wait: float) -> tuple[DeviceKind, list[str | None]]:
        """Choose the kind of device, and the GPU models to run on in turn. None stands for no GPU."""
        named = [self._spelled(name) for name in wanted if name.lower() != "all"]
        kind = backends.kinds()[device] if device else None
        if not wanted and not (kind.needs_gpu if kind else any(node.gpus for node in self.nodes)):
            return kind or backends.host(), [None]
        self._await_gpus(named or [None], 0 if self.is_embedded else wait)
        present = Counter(node.model for node in self.nodes for _ in range(node.gpus))
        models = (
            sorted(present) if len(named) < len(wanted) else [*dict.fromkeys(named)] or [present.most_common(1)[0][0]]
        )
        return kind or backends.kind_serving(models[0]), [*models]

    def serving(self, model: str | None) -> list[Node]:
        if model is None:
            return [node for node in self.nodes if node.cpus] or self.nodes
        return [node for node in self.nodes if node.gpus and node.model == model]

    def survey(self, nodes: Sequence[Node], wait: float) -> dict[Node, Facts | str]:
        """Ask each node for its facts. One that gives none has the reason in their place."""
        describe = ray.remote(num_cpus=0, max_retries=0)(on_node.describe)
        asked = {node: describe.options(scheduling_strategy=pinned_to(node)).remote(inventories()) for node in nodes}
        deadline = time.monotonic() + wait
        answers: dict[Node, Facts | str] = {}
        for node, answer in asked.items():
            try:
                answers[node] = Facts(**self.result(answer, deadline))
            except (TimeoutError, ray.exceptions.RayError) as error:
                answers[node] = f"it does not answer: {str(error).strip() or f'waited {wait:g} s'}"
        return answers

    def result(self, answer: Any, deadline: float = float("inf")) -> Any:
        """Wait for an answer. `ray.get` by itself would outwait a lost cluster."""
        while True:
            self.require_alive()
            try:
                return ray.get(answer, timeout=2 * POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                if time.monotonic() > deadline:
                    raise TimeoutError from None

    def _spelled(self, model: str) -> str:
        return next((node.model for node in self.nodes if node.model.lower() == model.lower()), model.upper())

    def _await_gpus(self, models: Sequence[str | None], wait: float) -> None:
        def lacking() -> list[str | None]:
            return [it for it in models if not any(node.gpus and it in (None, node.model) for node in self.nodes)]

        # An autoscaler adds a node only for a request that is waiting.
        scout = ray.remote(num_cpus=0, num_gpus=1, max_retries=0)(lambda: None)
        needs = [{MODEL_RESOURCE + model: 0.001} if model else {} for model in lacking() if wait]
        scouts = [scout.options(resources=resources).remote() for resources in needs]
        deadline = time.monotonic() + wait
        while lacking() and time.monotonic() < deadline:
            self.require_alive()
            time.sleep(POLL_SECONDS)
        for each in scouts:
            ray.cancel(each)
        if missing := lacking():
            models_there = ", ".join(sorted({node.model or "an unnamed model" for node in self.nodes if node.gpus}))
            advice = f"it has {models_there}" if models_there else "use --device cpu to go without"
            what = " and no ".join(f"{model} GPU" if model else "GPU" for model in missing)
            raise InfrastructureError(f"Ray finds no {what}{f' within {wait:g} s' if wait else ''}; {advice}")

    def _watch_head(self) -> None:
        while not self._closed.wait(1):
            try:
                socket.create_connection(self._head, 2).close()
                self._reached = time.monotonic()
            except OSError:
                self.is_lost = time.monotonic() - self._reached > _LOST_AFTER_SECONDS

    def _watch_nodes(self) -> None:
        while not self.is_embedded and not self._closed.wait(2 * POLL_SECONDS):
            try:
                self.nodes = _alive_nodes()
            except Exception:  # whether the head is gone is for the other watch to say
                continue


def inventories() -> list[list[str]]:
    return [list(kind.inventory) for kind in backends.kinds().values() if kind.inventory]


def pinned_to(node: Node) -> Any:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def _alive_nodes() -> list[Node]:
    def model(resources: Mapping[str, float]) -> str:
        return next((name.removeprefix(MODEL_RESOURCE) for name in resources if name.startswith(MODEL_RESOURCE)), "")

    return [
        Node(
            id=node["NodeID"],
            name=f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})",
            cpus=node["Resources"].get("CPU", 0),
            gpus=int(node["Resources"].get("GPU", 0)),
            model=model(node["Resources"]),
        )
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]
