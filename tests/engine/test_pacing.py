"""The pacer, on made-up times of steps."""

import random

import pytest

from warmturn.core.ledger import Speculation
from warmturn.engine.drafting.pacing import DraftPacer


def drafts_in(pacer, plain_seconds, cost=0.1):
    """Run a step for each plain time, with one draft of a 40% chance if the pacer allows it."""
    rng = random.Random(0)
    drafted = []
    for seconds in plain_seconds:
        drafts = int(pacer.threshold(1) < 0.4)
        accepted = drafts * (rng.random() < 0.4)
        pacer.observe(1, drafts, accepted, seconds * (1 + cost * drafts), 0.0)
        drafted.append(drafts)
    return drafted


@pytest.mark.parametrize("seed", range(3))
def test_steps_that_are_held_up_do_not_stop_the_drafts(seed):
    rng = random.Random(seed)
    times = [rng.uniform(1, 1.1) * rng.choice([1] * 9 + [4]) for _ in range(600)]
    assert sum(drafts_in(DraftPacer(Speculation()), times)) > 560


@pytest.mark.parametrize("later", [0.2, 5.0])
def test_it_follows_a_change_in_the_time_of_a_step(later):
    account = Speculation()
    pacer = DraftPacer(account)
    drafts_in(pacer, [1.0] * 200 + [later] * 30)
    saved, accepted = account.saved_seconds, account.accepted
    assert sum(drafts_in(pacer, [later] * 50)) >= 48
    assert account.saved_seconds - saved == pytest.approx(later * (account.accepted - accepted))


def test_drafts_that_cost_too_much_are_only_tried_now_and_then():
    pacer = DraftPacer(Speculation())
    assert 3 < sum(drafts_in(pacer, [1.0] * 1000, cost=0.8)) < 30
    assert sum(drafts_in(pacer, [1.0] * 1000)[-100:]) > 95


def test_the_ledger_divides_the_time_that_was_spent():
    account = Speculation()
    pacer = DraftPacer(account)
    pacer.observe(1, 0, 0, 1.1, following_seconds=0.1)
    pacer.observe(1, 3, 2, 1.6, following_seconds=0.1, drafting_seconds=0.3)
    spent = (account.following_seconds, account.drafting_seconds, account.verifying_seconds)
    assert spent == pytest.approx((0.2, 0.3, 0.2))
    assert account.net_seconds == pytest.approx(2 - 0.7)
