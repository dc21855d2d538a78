"""A sequence's status and its allocation's phase, through a whole life."""

from shadow import Shadow

from warmturn.cache import Phase
from warmturn.scheduler import SequenceStatus


def state(sequence):
    return sequence.status, sequence.allocation.phase, sequence.slot is not None


def test_status_phase_and_slot_through_a_load_a_preemption_and_the_end():
    shadow, prompt = Shadow(lower=(2000,), save_delay=0), list(range(40))
    shadow.ask(prompt)
    shadow.start()
    sequence = shadow.send(prompt, new=5)
    assert state(sequence) == (SequenceStatus.WAITING, Phase.QUEUED, False)
    shadow.step()
    assert state(sequence) == (SequenceStatus.RUNNING, Phase.LOADING, True)
    while shadow.copies:
        shadow.finish_copy(0)
    assert state(sequence) == (SequenceStatus.RUNNING, Phase.READY, True)
    shadow.step()
    shadow.scheduler._preempt(sequence, shadow.now)
    assert state(sequence) == (SequenceStatus.WAITING, Phase.QUEUED, False)
    shadow.settle()
    assert state(sequence) == (SequenceStatus.FINISHED, Phase.QUEUED, False)
    assert sequence.allocation.reuse.restored == {"disk": 39}
