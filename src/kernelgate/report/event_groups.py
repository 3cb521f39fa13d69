"""Group the events of a history, so that one kind of fault with one likely cause is one entry on all hardware."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..records.history import CaseHistory, History, RunPoint
from .events import HistoryEvent


class _Window(NamedTuple):
    """The commits in which an event's cause lies: those after `before`, up to `after`. Both count along the branch."""

    before: int
    after: int
    # Where the commit did not change: the day on which the event happened, or "" if it was there from the first run.
    day: str = ""

    @property
    def width(self) -> int:
        """Return how many tested commits lie in this range of commits, in which the cause of a change is sought."""
        return self.after - self.before

    def overlaps(self, other: "_Window") -> bool:
        """Return whether this range of commits is the same as `other`, or has a commit in common with it."""
        return self == other or max(self.before, other.before) < min(self.after, other.after)


class _Place(NamedTuple):
    """Where and when events happened."""

    hardware: str
    window: _Window
    # The name and the new version of each package that changed then.
    upgrades: frozenset[tuple[str, str]]


@dataclass
class _Cluster:
    """The events of one kind that happened at one place, and their operators."""

    place: _Place
    operators: set[str] = field(default_factory=set)
    # Each event as the index of its case, and its index among that case's events.
    members: list[tuple[int, int]] = field(default_factory=list)


def number_groups(history: History, events_by_case: Sequence[Sequence[HistoryEvent]]) -> list[list[int]]:
    """Group the failures and performance changes of all cases by likely cause, and return each event's group number.

    The lists that are returned are parallel to `events_by_case`. Events with one number are reported together.
    """
    positions = _number_commits(history.moments)
    clusters_by_kind: defaultdict[Hashable, dict[_Place, _Cluster]] = defaultdict(dict)
    for case_index, (case, events) in enumerate(zip(history.cases, events_by_case, strict=True)):
        for event_index, event in enumerate(events):
            place = _locate_event(case, event, history.moments, positions)
            cluster = clusters_by_kind[_classify_event(case, event)].setdefault(place, _Cluster(place))
            cluster.operators.add(case.op)
            cluster.members.append((case_index, event_index))

    numbers = [[0] * len(events) for events in events_by_case]
    groups = [group for clusters in clusters_by_kind.values() for group in _join_clusters(list(clusters.values()))]
    for number, group in enumerate(groups):
        for cluster in group:
            for case_index, event_index in cluster.members:
                numbers[case_index][event_index] = number
    return numbers


def _classify_event(case: CaseHistory, event: HistoryEvent) -> Hashable:
    """Return a key that is equal for history events that may be reported together, such as one failure in two cases.

    Rises in time, in memory and in counted work get the same key.
    """
    operator = case.op if event.kind in ("drift", "flaky") else ""
    direction = event.quantity == "error", event.ratio > 1, event.undone is None, event.undoes
    return case.is_imported, event.kind, event.fault, event.verdict, event.reason, operator, direction


def _number_commits(moments: Sequence[RunPoint]) -> list[int]:
    """Return for each of the runs in `moments` the number of its commit, counting distinct commits in order from 0.

    A run without a commit gets a number of its own.
    """
    positions: dict[str | int, int] = {}
    return [positions.setdefault(moment.commit or index, len(positions)) for index, moment in enumerate(moments)]


def _locate_event(
    case: CaseHistory, event: HistoryEvent, moments: Sequence[RunPoint], positions: Sequence[int]
) -> _Place:
    """Return the hardware, range of commits and package upgrades with which an event in a case's history happened.

    `moments` lists the runs, and `positions` gives each run's commit number. All events of unchecked and flaky cases
    get the same empty answer, as no commit is blamed.
    """
    if event.kind in ("unchecked", "flaky"):
        return _Place("", _Window(0, 0), frozenset())
    before, after = event.between
    window = _Window(positions[before], positions[after])
    if before != after and not window.width:
        window = window._replace(day=moments[after].started[:10])
    if event.kind == "drift":
        return _Place(case.hardware, window, frozenset())
    old, new = moments[before].versions, moments[after].versions
    upgrades = frozenset((name, version) for name, version in new.items() if old.get(name, version) != version)
    return _Place(case.hardware, window, upgrades)


def _join_clusters(clusters: Sequence[_Cluster]) -> list[list[_Cluster]]:
    """Group sets of like events, such as slowdowns, that probably come from one commit or one package upgrade.

    Each cluster holds the events on one hardware in one range of commits. Return a list of clusters for each cause. The
    narrowest ranges start the groups, so that a wide one cannot tie two causes together.
    """

    def order(cluster: _Cluster) -> tuple[bool, int, str, _Window]:
        """Return a sort key for a set of events: those without a package upgrade first, then by fewest commits."""
        place = cluster.place
        return bool(place.upgrades), place.window.width, place.hardware, place.window

    groups: list[list[_Cluster]] = []
    for cluster in sorted(clusters, key=order):
        by_upgrade = [group for group in groups if _has_same_upgrade(cluster, group)]
        by_commit = [group for group in groups if _has_same_commit(cluster, group[0])]
        if by_upgrade:
            after = cluster.place.window.after
            min(by_upgrade, key=lambda group: abs(group[0].place.window.after - after)).append(cluster)
        elif len(by_commit) == 1:  # with several, this one step is the sum of theirs
            by_commit[0].append(cluster)
        else:
            groups.append([cluster])
    return groups


def _has_same_upgrade(cluster: _Cluster, group: Sequence[_Cluster]) -> bool:
    """Return whether the events in `cluster` came with the same package upgrade as those already in `group`.

    Each hardware may get the upgrade on a different night. An upgrade that was rolled back and made again is another
    one.
    """
    place = cluster.place
    if place.upgrades.isdisjoint(group[0].place.upgrades):
        return False
    return all(other.place.window.overlaps(place.window) for other in group if other.place.hardware == place.hardware)


def _has_same_commit(cluster: _Cluster, founder: _Cluster) -> bool:
    """Return whether two sets of events, such as slowdowns, were probably caused by the same commit.

    `founder` is the first set of a group that `cluster` might join. Their ranges of commits must overlap, and be equal
    or concern a common operator. If `cluster` also came with a package upgrade, `founder` must have all its operators.
    """
    if not cluster.place.window.overlaps(founder.place.window):
        return False
    if cluster.place.upgrades:  # the upgrade is the likelier cause if it affects further operators
        return cluster.operators <= founder.operators
    return cluster.place.window == founder.place.window or not cluster.operators.isdisjoint(founder.operators)
