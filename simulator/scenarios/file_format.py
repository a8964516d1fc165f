"""The steps of a scenario file, and their reader."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from evenhand.model.amounts import canonical_name, parse_amount
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.ranges import Ranges
from evenhand.model.resources import NOTHING, Resources

_MAX_BYTES = 64 << 20
_MAX_CHURN_STEPS = 1_000_000


def _read_values(value: object) -> tuple[dict[str, int], dict[str, Ranges]]:
    if not isinstance(value, dict):
        raise ValueError('must map names to amounts, as in {"cpus": 2}')
    scalars, ranges = {}, {}
    for name, item in value.items():
        if type(item) in (int, float):
            scalars[name] = parse_amount(canonical_name(name), item)
        elif isinstance(item, list) and all(map(_is_span, item)):
            ranges[name] = Ranges(map(tuple, item))
        else:
            raise ValueError(f"{quoted(name)} must be a number, or ranges such as [[80, 89]]")
    return scalars, ranges


def _is_span(item: object) -> bool:
    return isinstance(item, list) and [type(end) for end in item] == [int, int]


def _read_resources(value: object) -> Resources:
    try:
        scalars, ranges = _read_values(value)
        return Resources(scalars=scalars, ranges=ranges)
    except EvenhandError as error:
        raise ValueError(str(error)) from None


def _read_amounts(value: object) -> dict[str, int]:
    """Thousandths by name. Zeros stay, and ranges count by their members."""
    try:
        scalars, ranges = _read_values(value)
    except EvenhandError as error:
        raise ValueError(str(error)) from None
    return scalars | {name: spans.size * 1000 for name, spans in ranges.items()}


_Resources = Annotated[Resources, PlainValidator(_read_resources)]
_Amounts = Annotated[dict[str, int], PlainValidator(_read_amounts)]
_Seconds = Annotated[float, Field(ge=0, le=1e12)]
_Count = Annotated[int, Field(ge=0)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class WithResources(Record):
    resources: _Resources
    reserved: dict[str, _Resources] = Field(default_factory=dict)

    @property
    def everything(self) -> Resources:
        return self.resources + (Resources(reserved=self.reserved) if self.reserved else NOTHING)


class RunningTask(WithResources):
    task: str
    role: str
    agent: str


class ExpectedOffer(WithResources):
    framework: str
    role: str
    agent: str | None = None
    agents: _Count | None = None


class AddAgent(WithResources):
    agent: str
    attributes: dict[str, Any] = Field(default_factory=dict)


class RemoveAgent(Record):
    agent: str


class AddFramework(Record):
    framework: str
    roles: list[str]
    suppressed: list[str] = Field(default_factory=list)
    used: list[RunningTask] = Field(default_factory=list)
    min_allocatable: list[_Amounts] | None = None


class RemoveFramework(Record):
    framework: str


class SetWeight(Record):
    role: str
    weight: float


class SetQuota(Record):
    role: str
    guarantees: _Amounts
    limits: _Amounts


class Answer(Record):
    framework: str
    role: str | None = None
    agent: str | None = None
    refuse_seconds: _Seconds


class Decline(Answer):
    pass


class Use(Answer, WithResources):
    task: str


class Release(Record):
    task: str


class Suppress(Record):
    framework: str
    roles: list[str] = Field(default_factory=list)


class Revive(Record):
    framework: str
    roles: list[str] = Field(default_factory=list)


class Advance(Record):
    seconds: _Seconds


class Allocate(Record):
    offers: list[ExpectedOffer]


class Request(Record):
    framework: str
    role: str
    resources: _Resources
    tasks: _Count | None = None


class Churn(Record):
    steps: Annotated[int, Field(ge=0, le=_MAX_CHURN_STEPS)]
    keep: list[str] = Field(default_factory=list)
    at_least: dict[str, _Count]


class Scenario(Record):
    version: Literal[1] = 1
    about: str = ""
    compare: Literal["exact", "totals"] = "exact"
    quirk: str = ""
    min_allocatable: list[_Amounts] = Field(default_factory=lambda: [{"cpus": 10}, {"mem": 32_000}])
    uses: list[str] = Field(default_factory=list)
    steps: list[Any]


_OPS: Mapping[str, type[Record]] = {
    "add_agent": AddAgent,
    "remove_agent": RemoveAgent,
    "add_framework": AddFramework,
    "remove_framework": RemoveFramework,
    "set_weight": SetWeight,
    "set_quota": SetQuota,
    "decline": Decline,
    "use": Use,
    "release": Release,
    "suppress": Suppress,
    "revive": Revive,
    "advance": Advance,
    "allocate": Allocate,
    "request": Request,
    "churn": Churn,
}
_FAULTS = {"extra_forbidden": "is an unknown key", "missing": "is missing", "model_type": "must be a JSON object"}
_Kind = TypeVar("_Kind", bound=Record)


def load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise invalid("", f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > _MAX_BYTES:
        raise invalid("", f"is larger than the maximum of {_MAX_BYTES >> 20} MiB")
    try:
        # Given bytes, json tells UTF-8 from UTF-16 and skips a byte order mark.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise invalid("", "is nested too deeply to be a scenario") from None
    except ValueError as error:
        raise invalid("", f"is not JSON: {error}") from None


def parse(document: object) -> tuple[Scenario, list[tuple[str, Record]]]:
    """The scenario, and each step with a label such as `step 3 (allocate)`."""
    scenario = _validated(Scenario, document)
    steps = [_parse_step(number, step, scenario) for number, step in enumerate(scenario.steps, start=1)]
    if not any(
        isinstance(step, Allocate) or (isinstance(step, Churn) and any(step.at_least.values())) for _, step in steps
    ):
        raise invalid("steps", "check nothing: add an allocate step, or a churn step with a floor in at_least")
    return scenario, steps


def at_step(label: str, error: EvenhandError) -> EvenhandError:
    return invalid("", f"{label}: {error}")


def _parse_step(number: int, step: object, scenario: Scenario) -> tuple[str, Record]:
    label = f"step {number}"
    try:
        if not isinstance(step, dict):
            raise invalid("", _FAULTS["model_type"])
        if "op" not in step:
            raise invalid("op", _FAULTS["missing"])
        op = step["op"]
        if not isinstance(op, str) or op not in _OPS:
            raise invalid("op", f"{quoted(op)} is not one of {', '.join(_OPS)}")
        label = f"step {number} ({op})"
        parsed = _validated(_OPS[op], {key: value for key, value in step.items() if key != "op"})
        if isinstance(parsed, Allocate):
            _check_rows(parsed, scenario)
    except EvenhandError as error:
        raise at_step(label, error) from None
    return label, parsed


def _check_rows(step: Allocate, scenario: Scenario) -> None:
    needed, other = ("agent", "agents") if scenario.compare == "exact" else ("agents", "agent")
    for index, row in enumerate(step.offers):
        if getattr(row, needed) is None:
            raise invalid(f"offers[{index}].{needed}", f"is needed when compare is {scenario.compare}")
        if getattr(row, other) is not None:
            raise invalid(f"offers[{index}].{other}", f"has no meaning when compare is {scenario.compare}")


def _validated(kind: type[_Kind], value: object) -> _Kind:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling says more.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in fault["loc"])
        message = _FAULTS.get(fault["type"], fault["msg"].removeprefix("Value error, ").removeprefix("Input "))
        raise invalid(field.removeprefix("."), message) from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values:
            raise invalid("", f"the key {quoted(key)} is given twice in one object")
        values[key] = value
    return values
