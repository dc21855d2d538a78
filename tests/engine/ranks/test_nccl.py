"""Ranks on two real GPUs."""

import psutil
import pytest
import torch
from ranked import RankedRig
from rig import words

from warmturn.engine.ranks.team import Team
from warmturn.errors import RankError


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "layer_split"])
def test_two_gpus_over_nccl(flag, tmp_path):
    with RankedRig("qwen3_5_moe", tmp_path, start=Team, device="cuda", **{flag: 2}) as rig:
        assert rig.model.ranks.world.uses_nccl
        first = rig.ask(words(70, 1), new=8)
        rig.restart()
        second = rig.ask(first.history + words(40, 2), new=8)
        assert second.reuse.restored == {"disk": len(first.history) - 1}

        [peer] = rig.team.followers._peers
        for process in (psutil.Process(), psutil.Process(peer.launched._process.pid)):
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1"}
        turn = rig.send(words(20, 3), new=200)
        rig.until(lambda: len(turn.reply) > 2)
        peer.launched.kill()
        with pytest.raises(RankError, match="rank 1 has died: it was killed by SIGKILL"):
            rig.until(lambda: turn.outcome)
