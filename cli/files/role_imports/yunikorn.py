"""YuniKorn's queues.yaml, bare or inside a ConfigMap or Helm values."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from fractions import Fraction

from evenhand.cli.files.role_imports.imported import RoleFile
from evenhand.cli.files.role_imports.yaml_nodes import Node, read_documents
from evenhand.model import EvenhandError, RoleChange
from evenhand.model.amounts import SCALAR_NAMES, canonical_name, check_amount, format_amount
from evenhand.model.errors import invalid, quoted

_DIALECT = "YuniKorn queues (memory in bytes, vcore in cores)"
_KEY = "queues.yaml"
_QUEUE_NAME = re.compile(r"[A-Za-z0-9_:#@-]{1,64}")
_QUANTITY = re.compile(r"([0-9]{1,30})\s*(m|[kMGTPE]|[KMGTPE]i)?")
_FACTORS = {None: Fraction(1), "m": Fraction(1, 1000)} | {
    unit: Fraction(base**power)
    for base, units in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, unit in enumerate(units.split(), start=1)
}
_MIB = 2**20
_NAMES = {"vcore": "cpus", "memory": "mem", "ephemeral-storage": "disk", "nvidia.com/gpu": "gpus"}
_SPELLINGS = {name: spelling for spelling, name in _NAMES.items()}
_LIMITS = "caps for each user or group; --member-limit of `role set` caps all users alike"
_ACL = "who may use a role is set on tokens"
_LOST_OF_PARTITION = {
    "placementrules": "frameworks name their own roles",
    "limits": _LIMITS,
    "preemption": "reclaim is set on the master",
    "nodesortpolicy": "frameworks choose among agents",
    "usergroupresolver": "users are known by their tokens",
    "statedumpfilepath": "there is no state dump",
}
_LOST_OF_QUEUE = {
    "limits": _LIMITS,
    "maxapplications": "a role has no cap on its frameworks",
    "properties": "sorting, priority and preemption settings",
    "adminacl": _ACL,
    "submitacl": _ACL,
    "childtemplate": "a new sub-role starts without settings",
}


def read_yunikorn(text: str) -> RoleFile:
    reader = _Reader()
    reader.read(_configuration(text, reader.dropped))
    return RoleFile(list(reader.changes.values()), _DIALECT, False, reader.dropped, reader.notes)


def _configuration(text: str, dropped: list[str]) -> Node:
    # Only two, since every text within the file is parsed afresh.
    found = list(itertools.islice(_configurations(text, dropped), 2))
    if not found:
        raise invalid("", f"names no queue: YAML must have YuniKorn's `partitions`, or be a ConfigMap with {_KEY}")
    if len(found) > 1:
        raise found[1].fault("", f"this is a second configuration, after that on line {found[0].line}: keep one")
    return found[0]


def _configurations(text: str, dropped: list[str]) -> Iterator[Node]:
    for document in read_documents(text):
        for each in document.get("items").members("items") or [document]:
            if isinstance(each.value, dict) and "partitions" in each.value:
                yield each
            for holder in ("data", "yunikornDefaults"):
                if (inner := each.get(holder).get(_KEY)).value is not None:
                    others = [key for key in each.get(holder).fields(holder) if key != _KEY]
                    dropped += [f"{holder}: the setting {quoted(key)}" for key in others]
                    # A block of text starts on the line after its key.
                    yield from read_documents(inner.text(_KEY), inner.line + 1)


class _Reader:
    def __init__(self) -> None:
        self.changes: dict[str, RoleChange] = {}
        self.dropped: list[str] = []
        self.notes: list[str] = []

    def read(self, configuration: Node) -> None:
        configuration.fields("", "partitions", "checksum")
        partition = self._partition(configuration.get("partitions"))
        partition.fields("the partition", "name", "queues", *_LOST_OF_PARTITION)
        self._drop("the partition", partition, _LOST_OF_PARTITION)
        top = partition.get("queues").members("queues")
        if not top:
            raise partition.fault("the partition", "names no queue")
        if len(top) == 1 and top[0].get("name").text("name").lower() == "root":
            resources = self._checked("root", top[0])
            if any(each.value for each in resources.values()):
                raise top[0].get("resources").fault("queue root", "cannot have resources: it is the whole cluster")
            partition = top[0]
        self._children(partition, "root", {})

    def _partition(self, partitions: Node) -> Node:
        by_name: dict[str, Node] = {}
        for each in partitions.members("partitions"):
            if (name := each.get("name").text("name").lower() or "default") in by_name:
                raise each.fault("partitions", f"{quoted(name)} is listed twice")
            by_name[name] = each
        if len(by_name) == 1:
            return by_name.popitem()[1]
        if "default" not in by_name:
            raise partitions.fault("partitions", "must hold one partition, or one called default")
        chosen = by_name.pop("default")
        self.dropped += [f"the partition {quoted(name)} and its queues: there is one role tree" for name in by_name]
        return chosen

    def _children(self, parent: Node, path: str, caps: Mapping[str, int]) -> Counter[str]:
        """Returns what they are guaranteed together."""
        seen: dict[str, str] = {}
        floors: Counter[str] = Counter()
        for queue in parent.get("queues").members(f"queue {path}, queues"):
            queue.fields(f"a queue under {path}")
            name = queue.get("name").text("name")
            if not _QUEUE_NAME.fullmatch(name):
                rule = "use 1 to 64 letters, digits and _:#@-, and nest a sub-queue under `queues`"
                raise queue.fault(f"a queue under {path}", f"{quoted(name)} is not a name: {rule}")
            if name.lower() in seen:
                raise queue.fault(f"queue {path}.{name}", f"is listed twice, once as {quoted(seen[name.lower()])}")
            seen[name.lower()] = name
            floors.update(self._queue(queue, f"{path}.{name}", caps))
        return floors

    def _queue(self, queue: Node, path: str, caps: Mapping[str, int]) -> Counter[str]:
        place = f"queue {path}"
        self._checked(path, queue)
        floor = self._amounts(f"{place}, guaranteed", queue.get("resources").get("guaranteed"))
        cap = self._amounts(f"{place}, max", queue.get("resources").get("max"))
        role = path.removeprefix("root.").replace(".", "/")
        try:
            self.changes[role] = RoleChange(role, guarantee=floor, limit=cap)
        except EvenhandError as error:
            raise queue.fault(place, error.message) from None
        if role != role.lower():
            self.notes.append(f"{place} is the role {role}: unlike in YuniKorn, its case matters")
        _check_within(queue, place, "its max", cap, "the max above it", caps)
        caps = {**caps, **cap}
        _check_within(queue, place, "its guarantee", floor, "the max", caps)
        below = self._children(queue, path, caps)
        _check_within(queue, place, "the sum of its children's guarantees", below, "its own", floor)
        _check_within(queue, place, "the sum of its children's guarantees", below, "the max", caps)
        return below | Counter(floor)

    def _checked(self, path: str, queue: Node) -> dict[str, Node]:
        """Returns the parts of its resources."""
        queue.fields(f"queue {path}", "name", "parent", "resources", "queues", *_LOST_OF_QUEUE)
        self._drop(f"queue {path}", queue, _LOST_OF_QUEUE)
        return queue.get("resources").fields(f"queue {path}, resources", "guaranteed", "max")

    def _drop(self, place: str, node: Node, reasons: Mapping[str, str]) -> None:
        self.dropped += [f"{place}: {key} ({reason})" for key, reason in reasons.items() if node.get(key).value]

    def _amounts(self, place: str, quantities: Node) -> dict[str, int]:
        amounts: dict[str, int] = {}
        for spelling, node in quantities.fields(place).items():
            if spelling == "pods" or spelling.startswith("hugepages-"):
                self.dropped.append(f"{place}: {spelling} (only Kubernetes has this resource)")
                continue
            text = node.text(f"{place}.{spelling}")
            try:
                name = self._name(place, spelling)
                if name in amounts:
                    raise invalid("", f"is a second amount of {name}")
                amounts[name] = _amount(name, text)
            except EvenhandError as error:
                raise node.fault(f"{place}.{spelling[:64]}", error.message) from None
            if name in ("mem", "disk") and 0 < amounts[name] <= 1000 and text.strip().isdigit():
                self.notes.append(f"{place}.{spelling}: {text} is in bytes, so at most 1 MiB; for megabytes add M")
        return amounts

    def _name(self, place: str, spelling: str) -> str:
        if spelling in _NAMES:
            return _NAMES[spelling]
        name = canonical_name(spelling)
        if name in ("mem", "disk"):
            raise invalid("", f"is a custom resource to YuniKorn, so its unit is unknown: write {_SPELLINGS[name]}")
        if name in SCALAR_NAMES:
            self.notes.append(
                f"{place}: {spelling} is read as {_SPELLINGS[name]}; to YuniKorn it was a custom resource"
            )
        return name


def _amount(name: str, text: str) -> int:
    match = _QUANTITY.fullmatch(text.strip())
    if match is None or (match[2] == "m" and name != "cpus"):
        units = "m for thousandths" if name == "cpus" else "k, M, G, T or Ki, Mi, Gi, Ti"
        raise invalid("", f"{quoted(text)} is not a YuniKorn quantity: write a whole number, bare or with {units}")
    exact = int(match[1]) * _FACTORS[match[2]] / (_MIB if name in ("mem", "disk") else 1)
    # Rounded down, so that children's guarantees that fill their parent's exactly still fit in it.
    thousandths = int(exact * 1000) or round(exact * 1000)
    if exact and not thousandths:
        raise invalid("", f"{quoted(text)} is in bytes, which is too little to count: add a unit, as in {match[1]}Mi")
    check_amount(name, thousandths)
    return thousandths


def _check_within(
    queue: Node, place: str, what: str, amounts: Mapping[str, int], bound: str, bounds: Mapping[str, int]
) -> None:
    for name, amount in amounts.items():
        if amount > bounds.get(name, amount):
            unit = " MiB" if name in ("mem", "disk") else ""
            over, under = (format_amount(each) + unit for each in (amount, bounds[name]))
            raise queue.fault(place, f"{what}, {over} of {_SPELLINGS.get(name, name)}, is above {bound}, {under}")
