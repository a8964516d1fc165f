"""Which tokens a restored store has."""

import itertools
import random

import pytest

from evenhand.master.core.stored import CLUSTER, TOKEN, StoredToken, decode_state, encode
from evenhand.master.core.stored.restoring import with_latest_tokens
from evenhand.model import Principal, TokenKind
from evenhand.model.terms import Term
from evenhand.wire.tokens import digest_of


class History:
    """A token's text is its name and a number."""

    def __init__(self, driver):
        self.driver, self.numbers = driver, itertools.count(1)

    def make(self, name, kind=TokenKind.READ_ONLY):
        self.driver.advance(1)
        token = StoredToken(Principal(name, kind), digest_of(text := f"{name}{next(self.numbers)}"), self.driver.now)
        self.driver.perform(self.driver.core.tokens.create(token, replace=True))
        return text

    def revoke(self, name):
        self.driver.advance(1)
        self.driver.perform(self.driver.core.tokens.revoke(name))

    def back_up(self):
        self.driver.advance(1)
        return dict(self.driver.records), self.driver.now

    def restore(self, backup, *, over=None, starts=True):
        self.driver.advance(1)
        restored = with_latest_tokens(*backup, self.driver.records if over is None else over, self.driver.now)
        self.driver.records = restored.records
        if starts:
            self.driver.restart()
        return restored

    def live(self, *texts):
        digests = {token.digest for token in decode_state(self.driver.records).tokens.values()}
        return [text for text in texts if digest_of(text) in digests]


@pytest.fixture
def history(driver):
    return History(driver)


def test_the_store_that_is_replaced_has_the_last_word_however_often(history):
    revoked, replaced, kept = map(history.make, "abc")
    first = history.back_up()
    history.driver.restart()
    second = history.back_up()
    history.revoke("a")
    newer, later = map(history.make, "bd")
    for backup in (first, second, first):
        assert history.restore(backup, starts=False).unchecked == []
        assert history.live(revoked, replaced, kept, newer, later) == [kept, newer, later]


@pytest.mark.parametrize("fault", ["empty", "another cluster", "damaged token"])
def test_without_a_store_to_compare_with_every_token_is_in_doubt_each_time(history, fault):
    token, backup = history.make("a"), history.back_up()
    other = encode(decode_state(backup[0]).cluster._replace(term=Term("other", 10**15)))
    over = {"empty": {}, "another cluster": {CLUSTER: other}, "damaged token": backup[0] | {TOKEN + "a": b"{"}}[fault]
    assert history.restore(backup, over=over).unchecked == ["a", "admin"]
    history.make("later")
    assert history.restore(backup).unchecked == ["a", "admin"]
    assert history.live(token) == [token]


def test_damage_to_another_record_does_not_revive_a_token(history):
    token, backup = history.make("a"), history.back_up()
    history.revoke("a")
    history.restore(backup, over=history.driver.records | {"role/eng": b"{"})
    assert history.live(token) == []


@pytest.mark.parametrize("starts", [False, True])
def test_a_later_backup_makes_up_for_what_the_restore_of_an_earlier_one_missed(history, starts):
    gone, first = history.make("a"), history.back_up()
    history.revoke("a")
    made, second = history.make("b"), history.back_up()
    history.restore(first, over={}, starts=starts)
    assert history.live(gone, made) == [gone]
    history.restore(second)
    assert history.live(gone, made) == [made]
    history.revoke("b")
    history.restore(second)
    assert history.live(gone, made) == []


def test_a_store_that_was_left_behind_yields_to_the_backup(history):
    gone = history.make("a")
    left_behind, _ = history.back_up()
    history.driver.restart()
    history.revoke("a")
    made = history.make("b")
    history.restore(history.back_up(), over=left_behind)
    assert history.live(gone, made) == [made]


def test_an_admin_is_left_where_each_side_has_revoked_the_others(history):
    other, first = history.make("other", TokenKind.ADMIN), history.back_up()
    history.revoke("other")
    second = history.back_up()
    history.restore(first, over={})
    history.revoke("admin")
    history.restore(second)
    assert history.live("admin", other) == [other]


@pytest.mark.parametrize("seed", range(50))
def test_no_restore_revives_what_its_store_has_seen_revoked(history, seed):
    pick, backups, tokens, revoked = random.Random(seed), [history.back_up()], [], set()
    for _ in range(25):
        before, step, name = set(history.live(*tokens)), pick.random(), pick.choice("abc")
        if step < 0.3:
            tokens.append(history.make(name))
        elif step < 0.45 and history.driver.core.tokens.named(name):
            history.revoke(name)
        elif step < 0.7:
            backups.append(history.back_up())
        elif step < 0.8:
            history.restore(pick.choice(backups), over={})
            before, revoked = set(), set()
        else:
            history.restore(pick.choice(backups))
        revoked |= before.difference(history.live(*tokens))
        assert history.live("admin", *revoked) == ["admin"]
