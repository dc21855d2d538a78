"""Works out which tiers a hit in vLLM came from, and how much of it faults in them have lost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from warmturn.core.request import Loss
from warmturn.store.keyed.outcomes import ValueOutcome, loss_beyond

# The sources of a load that vLLM and warmturn name alike. Any other is on another machine.
_LOCAL_TIERS = ("host", "disk")
_GROUP_ID_BYTES = 4


@dataclass
class RequestState:
    """Owns what warmturn's secondary tiers know of one request. vLLM's context holds it."""

    adapter: str | None = None  # the path of its LoRA adapter
    # For each `SecondaryTier`, the keys that vLLM has looked up there.
    lookups: defaultdict[Any, set[bytes]] = field(default_factory=lambda: defaultdict(set))


def request_state(context: Any) -> RequestState:
    """Return the state in vLLM's context of a request, adding it on first use."""
    state: RequestState | None = context.get_state(RequestState)
    if state is None:
        state = RequestState()
        context.set_state(state)
    return state


def group_id_of(key: bytes) -> int:
    """Return the KV cache group of one of vLLM's offload keys, which ends with the group's id."""
    return int.from_bytes(key[-_GROUP_ID_BYTES:], "big")


def explain_hit(
    connector: Any, request_id: str, local: int, hit: int
) -> tuple[dict[str, int], Loss | None]:
    """Return the tokens of a request's hit by tier, and what was lost to a slow or damaged tier.

    The first `local` of its `hit` tokens were on the device, and `connector` loaded the rest.
    """
    offloader = _offloading_scheduler(connector)
    if offloader is None:
        return {"device": local, "host": hit - local}, None
    context = offloader._req_status[request_id].req_context
    end_by_key = context._offload_key_positions
    outcomes = _outcomes(context)

    def tier_of(key: bytes) -> str:
        source = str(offloader.manager.get_load_source(key, context))
        if source not in _LOCAL_TIERS:
            return "remote"
        # vLLM says "disk" for all that warmturn's tier holds, even if it is in the remote store.
        if source == "disk" and key in outcomes:
            return outcomes[key].tier
        return source

    # A token is counted under the tier that had its full KV. In a model with no full KV, the whole
    # hit is counted under the tier that had the snapshot.
    groups = offloader.config.kv_group_configs
    full_groups = [group for group in groups if group.sliding_window_size_in_chunks is None]
    if full_groups:
        group_id = full_groups[0].group_idx
        chunk_tokens = full_groups[0].tokens_per_chunk
    else:
        group_id = groups[0].group_idx
        chunk_tokens = hit
    suffix = group_id.to_bytes(_GROUP_ID_BYTES, "big")
    key_by_end = {end: key for key, end in end_by_key.items() if key[-_GROUP_ID_BYTES:] == suffix}

    restored = Counter(device=local)
    start = local
    while start < hit:
        chunk_start = start - start % chunk_tokens
        end = min(hit, chunk_start + chunk_tokens)
        tier = tier_of(key_by_end[end]) if end in key_by_end else "host"
        restored[tier] += end - start
        start = end
    values = ((end_by_key.get(key, 0), outcome) for key, outcome in outcomes.items())
    return dict(restored), loss_beyond(hit, values)


def _outcomes(context: Any) -> dict[bytes, ValueOutcome]:
    """Return the outcome of each key that was looked up for a request.

    If there are several secondary tiers, vLLM reads a key from the first that has it.
    """
    outcomes: dict[bytes, ValueOutcome] = {}
    for tier, keys in request_state(context).lookups.items():
        for item in tier.items(keys, context):
            earlier = outcomes.get(item.name)
            outcome = tier.keyed_store.outcome(item)
            if outcome and (earlier is None or earlier.fault):
                outcomes[item.name] = outcome
    return outcomes


def _offloading_scheduler(connector: Any) -> Any:
    """Return the scheduler's half of vLLM's offloading connector, or None if there is none."""
    # vLLM's MultiConnector wraps several connectors.
    for member in getattr(connector, "_connectors", [connector]):
        if type(member).__name__ == "OffloadingConnector":
            return member.connector_scheduler
    return None
