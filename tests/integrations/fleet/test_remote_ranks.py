"""Servers with several ranks share state through each real store."""

from ranked import RankedRig
from rig import words


def test_only_a_server_with_the_same_sharding_resumes(store, join):
    with RankedRig("lara_mini", remote_cache=store.url, tensor_parallel_size=2) as rig:
        prompt = rig.ask(words(60, 1), new=1).prompt
        rig.restart()
        assert rig.ask([*prompt, 5], new=1).reuse.restored == {"remote": 60}
    assert join(store.url).ask([*prompt, 5], new=1).cached == 0
