"""Numbers the processes of one SGLang server."""

from sglang.srt.runtime_context import get_parallel


def own_rank() -> int:
    """Return this process's rank among all the server's replicas, stages and tensor shards."""
    parallel = get_parallel()
    replica = parallel.dp_rank or 0
    stage = replica * parallel.pp_size + parallel.pp_rank
    return int(stage * parallel.tp_size + parallel.tp_rank)
