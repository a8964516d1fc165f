"""A framework's wishes as the master has confirmed them, and as they will be once its calls are answered."""

from collections.abc import Iterable, Sequence

from evenhand.client.wishes import Order, Request, Wishes
from evenhand.model import Demand, FrameworkSpec, calls

RoleCall = calls.Suppress | calls.Unsuppress | calls.ClearFilters | calls.Revive


class Stance:
    """Every role is suppressed until the framework shows whether it wants classic offers."""

    def __init__(self, spec: FrameworkSpec) -> None:
        self.confirmed = Wishes(spec, set(spec.roles))
        self.intended = self.confirmed.copy()
        self._undecided_roles = set(spec.roles)
        self._classic: bool | None = None

    def request(self, role: str | None, entries: Sequence[Demand]) -> Request:
        request = Request(self.intended.checked_role("role", role), entries)
        self._classic = False
        return request

    def select_roles(self, call: RoleCall) -> RoleCall:
        for index, role in enumerate(call.roles):
            self.intended.checked_role(f"roles[{index}]", role)
        if not isinstance(call, calls.ClearFilters):
            self._undecided_roles.difference_update(call.roles or self.intended.spec.roles)
        return call

    def update(self, spec: FrameworkSpec) -> calls.UpdateFramework:
        added = set() if self._classic else set(spec.roles).difference(self.intended.spec.roles)
        self._undecided_roles |= added
        suppressed = [role for role in spec.roles if role in self.intended.suppressed or role in added]
        return calls.UpdateFramework(spec, suppressed)

    def start_reading(self) -> calls.Unsuppress | None:
        """The call for classic offers, if the framework reads its first event without having requested."""
        if self._classic is not None:
            return None
        self._classic = True
        roles = [role for role in self.intended.spec.roles if role in self._undecided_roles]
        return calls.Unsuppress(roles) if roles else None

    def after_refusal(self, pending: Iterable[Order]) -> None:
        self.intended = self.confirmed.copy()
        for order in pending:
            self.intended.apply(order)
