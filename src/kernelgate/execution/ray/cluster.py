"""The Ray cluster that this process has joined: its nodes, what they have, and whether it is still there."""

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
from ...records.node import Facts, Node
from . import node as on_node

MODEL_RESOURCE = "accelerator_type:"
POLL_SECONDS = 0.25
# Ray ends a driver by itself after a minute without the head, with an exit code that would blame a kernel.
_LOST_AFTER_SECONDS = 10
_SIZED = re.compile(r".+-\d+G")
_SIZING_SECONDS = 30

ray.cloudpickle.register_pickle_by_value(on_node)


class Cluster:
    def __init__(self, head: tuple[str, int], variables: Mapping[str, str], is_embedded: bool) -> None:
        """Start watching the cluster. `variables` are for its worker processes."""
        self.variables, self.is_embedded = variables, is_embedded
        self._head, self._reached = head, time.monotonic()
        self._closed = threading.Event()
        self.is_lost = False
        # By node, its model with the size of its memory, as in A100-80G.
        self._sized: dict[str, str] = {}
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
        if not wanted:
            models = [self._present().most_common(1)[0][0]]
        else:
            models = sorted(self._present()) if len(named) < len(wanted) else [*dict.fromkeys(named)]
        return kind or backends.kind_serving(models[0]), [*models]

    def serving(self, model: str | None) -> list[Node]:
        if model is None:
            return [node for node in self.nodes if node.cpus] or self.nodes
        nodes = [node for node in self.nodes if node.gpus]
        sized = self._with_sizes(nodes) if _SIZED.fullmatch(model) else {}
        return [node for node in nodes if model in (node.model, sized.get(node.id))]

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

    def _present(self) -> Counter[str]:
        """Count the GPUs of each model. Ray takes those of all sizes for one, so they are told apart here."""
        present: Counter[str] = Counter()
        for model in dict.fromkeys(node.model for node in self.nodes if node.gpus):
            nodes = self.serving(model)
            sized = self._with_sizes(nodes) if len(nodes) > 1 else {}
            names = {sized.get(node.id, model) for node in nodes}
            is_mixed = len(names) > 1 and model not in names
            present.update(sized[node.id] if is_mixed else model for node in nodes for _ in range(node.gpus))
        return present

    def _with_sizes(self, nodes: Sequence[Node]) -> dict[str, str]:
        for node, facts in self.survey([it for it in nodes if it.id not in self._sized], _SIZING_SECONDS).items():
            size = re.search(r"(\d+)GB", " ".join(facts.cards)) if isinstance(facts, Facts) else None
            self._sized[node.id] = f"{node.model}-{size[1]}G" if size else node.model
        return self._sized

    def _spelled(self, model: str) -> str:
        spelled = next((node.model for node in self.nodes if node.model.lower() == model.lower()), None)
        return spelled or re.sub(r"(-\d+G)B$", r"\1", model.upper())

    def _await_gpus(self, models: Sequence[str | None], wait: float) -> None:
        def lacking() -> list[str | None]:
            return [it for it in models if not (self.serving(it) if it else any(node.gpus for node in self.nodes))]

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
            names = {self._sized.get(node.id, node.model) for node in self.nodes if node.gpus}
            models_there = ", ".join(sorted(name or "an unnamed model" for name in names))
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
        labels = (name.removeprefix(MODEL_RESOURCE) for name in resources if name.startswith(MODEL_RESOURCE))
        return min(labels, key=len, default="")  # a node may be labelled with its size as well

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
