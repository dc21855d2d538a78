"""Links each new request to the earlier ones that it continues, edits or forks from."""

from warmturn.cache.allocation import Lease
from warmturn.cache.index.nodes import Visit
from warmturn.cache.policy.base import Policy
from warmturn.cache.sessions.histories import Lineages, Relation, are_named_apart, served_elsewhere
from warmturn.cache.sessions.turns import Kinship, NamedSessions, recurs
from warmturn.cache.snapshots import snap
from warmturn.cache.state import Shared
from warmturn.cache.tiers.residency import Holdings


class Succession:
    """The links serve two ends: to explain a request's miss, and to steer eviction."""

    def __init__(self, shared: Shared, holdings: Holdings, policy: Policy) -> None:
        self._near, self._tree = shared.config.near, shared.tree
        self._holdings, self._policy = holdings, policy
        self._lineages, self._named = Lineages(shared.config), NamedSessions()

    def link(self, lease: Lease, previous: Visit | None, matched: int, guess: Kinship) -> None:
        """`previous` is the latest visit that shares `matched` tokens with the lease's prompt.

        `guess` is how the two are related, judged by their tokens alone.
        """
        relations = self._trace_history(lease, previous, matched)
        if not lease.store:
            return
        if lease.repeat:
            # Its client may go on from any of the replies, so none of them follows another.
            self._policy.arrive(lease.visit, None, matched, None)
            return
        kin = _corrected(guess, lease.visit, previous, relations)
        self._steer_eviction(lease, previous, matched, kin)

    def _trace_history(self, lease: Lease, previous: Visit | None, matched: int) -> list[Relation]:
        """Note on the lease which history it belongs to, and what it changes of it."""
        visit = lease.visit
        last = self._named.latest(visit)
        relations = self._lineages.relate(visit, lease.tokens, previous, matched, last)
        closest = relations[0] if relations else None
        self._lineages.enter(visit, closest, remember=lease.store)
        lease.elsewhere = served_elsewhere(visit, closest)
        if closest:
            lease.parted = closest.parted
            lease.replaces, lease.culprit = closest.verdict.replaces, closest.verdict.culprit
            lease.forgotten = closest.verdict.forgotten
        return relations

    def _steer_eviction(
        self, lease: Lease, previous: Visit | None, matched: int, kin: Kinship
    ) -> None:
        visit = lease.visit
        last = self._named.succeed(visit)
        elsewhere = last is not previous and kin is not Kinship.CONTINUES
        if last and elsewhere and recurs(last, matched, lease.tokens):
            # It parts from its own history at a place that another session has passed since.
            kin, last.followed = Kinship.STRANGER, True
        visit.edits = kin is Kinship.EDITS
        if previous:
            if kin is not Kinship.STRANGER:
                previous.followed = (previous.ahead_of or previous).followed = True
            if kin is Kinship.CONTINUES:
                previous.continued, visit.unsaved_since = True, previous.unsaved_since
                self._abandon_reply(visit, previous, matched)
            elif matched >= self._near:
                lease.fork = snap(matched, lease.marks, self._near)
        for earlier in self._policy.arrive(visit, previous, matched, last):
            self._tree.touch(earlier.node.path())

    def _abandon_reply(self, visit: Visit, previous: Visit, matched: int) -> None:
        """Give up the last reply's state, if a next turn shows that no prompt will resume there."""
        if previous.replaced:
            self._holdings.abandon(*previous.replaced)
            previous.replaced = None
        if previous.length >= min(visit.length, matched + self._near):
            return
        if not (visit.transcript and previous.transcript):
            if matched >= previous.settled:
                self._holdings.abandon(previous, matched)
        elif visit.transcript.echoes(previous.transcript):
            self._holdings.abandon(previous, matched)
        else:
            visit.replaced = previous, matched


def _corrected(
    guess: Kinship, visit: Visit, previous: Visit | None, relations: list[Relation]
) -> Kinship:
    """By tokens, a stranger or an edit with a short message looks like a next turn."""
    if previous is None or are_named_apart(previous, visit):
        return Kinship.STRANGER
    if not visit.transcript:
        return guess
    for earlier, _, verdict in relations:
        if earlier is (previous.ahead_of or previous):
            return guess if verdict.goes_on else Kinship.EDITS
    return Kinship.STRANGER
