import pytest

from evenhand.model import Principal, TokenKind
from tests.model.refusals import refusal


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"name": "", "kind": TokenKind.ADMIN}, "name"),
        ({"kind": "admin"}, "kind"),
        ({"user": "ann"}, "roles"),
        ({"roles": ["eng"]}, "user"),
        ({"roles": "eng", "user": "ann"}, "roles"),
        ({"roles": ["eng/"], "user": "ann"}, "roles[0]"),
        ({"roles": ["eng"], "user": "root"}, "user"),
        ({"roles": ["eng"], "user": "ann; id"}, "user"),
        ({"roles": ["eng"], "user": "ann", "agent_id": "a1"}, "agent_id"),
        ({"kind": TokenKind.ADMIN, "roles": ["eng"]}, "roles"),
        ({"kind": TokenKind.DELEGATE, "user": "ann"}, "user"),
    ],
)
def test_rights_that_do_not_suit_the_kind_are_refused(fields, field):
    assert refusal(lambda: Principal(**{"name": "ann", **fields})).field == field


def test_only_admins_and_unbound_delegates_may_use_any_role():
    unbound = [kind for kind in TokenKind if kind is not TokenKind.USER and Principal("p", kind).may_use("eng")]
    assert unbound == [TokenKind.ADMIN, TokenKind.DELEGATE]
    assert not Principal("p", TokenKind.DELEGATE, ["ops"]).may_use("eng")
