"""Has every rank do each step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from warmturn.core.commands import Answer
from warmturn.core.step import StepInput, StepOutput
from warmturn.engine.ranks import followers
from warmturn.engine.ranks.answers import AnswerJoiner
from warmturn.engine.ranks.member import Member
from warmturn.engine.ranks.messages import Call
from warmturn.engine.ranks.team import Team
from warmturn.errors import RankError, describe


class TeamRunner:
    """Stands in for a `ModelRunner`, and owns the `Team` from here on.

    The output is rank 0's. It never waits for a follower's, since the step's collectives keep the
    ranks together, and a follower that fails says so.
    """

    def __init__(self, team: Team, report: Callable[[Answer], None]) -> None:
        """Make it before the ranks' runners, which report to it."""
        self._team = team
        self._followers = team.followers
        self._joiner = AnswerJoiner(team.size, report)
        team.leader.report = self._joiner.add
        team.followers.answered = self._joiner.add

    def execute(self, step: StepInput) -> StepOutput:
        with self._with_all_ranks():
            step = replace(step, commands=self._joiner.expect(step.commands))
            self._followers.send(step)
            output = self._team.leader.runner.execute(step)
            if output.failure is not None:
                self._require_in_step(output.failure)
        return output

    def collect(self) -> StepOutput:
        with self._with_all_ranks():
            return self._team.leader.runner.collect()

    def close(self) -> None:
        self._team.close()

    @contextmanager
    def _with_all_ranks(self) -> Iterator[None]:
        """Raise the loss of a rank in place of the block's result, which may then be garbage."""
        self._followers.require_all()
        try:
            yield
        except Exception as error:
            # A runner returns the model's errors, so this one has left the ranks out of step.
            self._followers.lose(RankError(f"rank 0 has failed: {describe(error)}"))
            raise self._followers.loss or error from error
        self._followers.require_all()

    def _require_in_step(self, failure: str) -> None:
        """Rank 0 has failed. The engine may retry only if no rank is left inside a collective.

        That is so if all have failed at the same place, as when a batch is too large for them all.
        """
        alone = RankError(f"rank 0 has failed, and the other ranks have not: {failure}")
        with self._followers.within(followers.GRACE_SECONDS, lambda: alone):
            self._followers.send(Call(Member.settle))
            own = self._team.leader.settle()
            others = self._followers.take_results()
        if any(other != own for other in others):
            self._followers.lose(alone)
        self._followers.forgive()
