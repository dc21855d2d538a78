"""Where this process stands among SGLang's."""

from sglang.srt.runtime_context import get_parallel


def own_rank() -> int:
    """A number that no other replica, stage or shard of the server has."""
    it = get_parallel()
    return int(((it.dp_rank or 0) * it.pp_size + it.pp_rank) * it.tp_size + it.tp_rank)
