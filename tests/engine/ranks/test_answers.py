"""The cache gets one answer to each command, whatever the ranks say and in whatever order."""

from itertools import permutations

import numpy as np
import pytest

from warmturn.core.commands import (
    DEVICE,
    Copied,
    Copy,
    Delete,
    Fault,
    Found,
    Record,
    Survey,
    Vanished,
)
from warmturn.core.spec import StateClass
from warmturn.engine.ranks.answers import AnswerJoiner

DISK = 1
NO_TOKENS = np.empty(0, np.int32)


def record(key):
    return Record(key, b"", b"", StateClass.FULL, 0, 4, NO_TOKENS, 100)


def joined(command, answers):
    """Return the one answer that three ranks' come to, and the commands that go out next."""
    reported = []
    joiner = AnswerJoiner(3, reported.append)
    assert joiner.expect([command]) == [command]
    for answer in answers:
        assert not reported
        joiner.add(answer)
    [answer] = reported
    return answer, joiner.expect([])


@pytest.mark.parametrize(
    ("sizes", "packed", "moved"), [((60, 80, 70), 80, 210), ((60, None, 70), None, 230)]
)
def test_a_copy_takes_the_longest_time_and_the_largest_size(sizes, packed, moved):
    copy = Copy(record(b"a"), DEVICE, DISK)
    answers = [Copied(copy.id, seconds, None, size) for seconds, size in enumerate(sizes)]
    for order in permutations(answers):
        assert joined(copy, order) == (Copied(copy.id, 2, None, packed, moved), [])


def test_damage_does_not_hide_behind_a_revoked_part():
    copy = Copy(record(b"a"), DISK, DEVICE)
    for faults in permutations([None, Fault.SLOW, Fault.DAMAGED]):
        answers = [Copied(copy.id, 0, fault) for fault in faults]
        assert joined(copy, answers) == (Copied(copy.id, 0, Fault.DAMAGED), [])


@pytest.mark.parametrize("other", [None, Fault.SLOW])
def test_a_failed_write_is_deleted_only_if_it_has_left_a_part(other):
    copy = Copy(record(b"a"), DEVICE, DISK)
    answers = [Copied(copy.id, 0, fault) for fault in (Fault.SLOW, other, Fault.SLOW)]
    assert joined(copy, answers)[1] == ([] if other else [Delete(DISK, b"a")])


def test_a_late_report_of_a_vanished_part_spares_its_replacement():
    joiner = AnswerJoiner(2, lambda answer: None)
    joiner.add(Vanished(DISK, [b"a"]))
    again = Copy(record(b"a"), DEVICE, DISK)
    assert joiner.expect([again]) == [Delete(DISK, b"a"), again]
    joiner.add(Vanished(DISK, [b"a", b"b"]))
    assert joiner.expect([]) == [Delete(DISK, b"b")]


def test_the_store_lacks_what_it_lacks_for_any_rank():
    survey = Survey(b"", NO_TOKENS, [4])
    lacking = [[record(b"b")], [], [record(b"a"), record(b"b")]]
    answer, _ = joined(survey, [Found(survey.id, records) for records in lacking])
    assert [found.key for found in answer.records] == [b"a", b"b"]
    answer, _ = joined(survey, [Found(survey.id, records) for records in (*lacking[:2], None)])
    assert answer.records is None
