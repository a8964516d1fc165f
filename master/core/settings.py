"""What an operator can set on a master."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evenhand.allocator.allocator import DEFAULT_MIN_OFFER
from evenhand.model.checks import check_seconds
from evenhand.model.errors import invalid
from evenhand.model.frameworks import checked_minimum


@dataclass(frozen=True, slots=True, kw_only=True)
class MasterSettings:
    """An offer expires after `offer_timeout_seconds`, and may go after `rescind_after_seconds` if others need it.

    `min_offer` lists alternatives, in thousandths by name, of which a classic offer must contain one.
    """

    offer_timeout_seconds: float = 30.0
    rescind_after_seconds: float = 2.0
    min_offer: Sequence[Mapping[str, int]] = DEFAULT_MIN_OFFER

    def __post_init__(self) -> None:
        for field in ("offer_timeout_seconds", "rescind_after_seconds"):
            check_seconds(field, getattr(self, field))
            if not getattr(self, field):
                raise invalid(field, "must be above 0")
        object.__setattr__(self, "min_offer", checked_minimum(self.min_offer))
