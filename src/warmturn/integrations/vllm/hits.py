"""Which tier a hit of vLLM's offloading connector came from, and what a tier's faults cost it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from warmturn.core.request import Loss
from warmturn.store.keyed.outcomes import Outcome, loss_beyond

# vLLM's names for the tiers that a key can be promoted from. Any other is on another machine.
_TIERS = {"host": "host", "disk": "disk"}


@dataclass
class Notes:
    """What warmturn's tiers know of one request. vLLM keeps it in the request's context."""

    adapter: str | None = None
    asked: defaultdict[Any, set[bytes]] = field(default_factory=lambda: defaultdict(set))  # by tier


def notes_of(context: Any) -> Notes:
    if (notes := context.get_state(Notes)) is None:
        context.set_state(notes := Notes())
    return notes  # type: ignore[no-any-return]


def explain_hit(
    connector: Any, request_id: str, local: int, hit: int
) -> tuple[dict[str, int], Loss | None]:
    """The tokens of a hit by tier, of which the first `local` were on the device."""
    offloader = _offloader(connector)
    if offloader is None:
        return {"device": local, "host": hit - local}, None
    context = offloader._req_status[request_id].req_context
    ends, outcomes = context._offload_key_positions, _outcomes(context)

    def tier_of(key: bytes) -> str:
        tier = _TIERS.get(offloader.manager.get_load_source(key, context), "remote")
        # To vLLM, all that warmturn's tier holds is on disk.
        outcome = outcomes.get(key) if tier == "disk" else None
        return outcome.tier if outcome else tier

    # A token counts for the tier of its full KV. Without any, all count for the snapshot's.
    groups = offloader.config.kv_group_configs
    full = next((group for group in groups if group.sliding_window_size_in_chunks is None), None)
    number = (full or groups[0]).group_idx.to_bytes(4, "big")
    chunk = full.tokens_per_chunk if full else hit
    keys = {end: key for key, end in ends.items() if key[-4:] == number}
    restored, start = Counter(device=local), local
    while start < hit:
        end = min(hit, start - start % chunk + chunk)
        restored[tier_of(keys[end]) if end in keys else "host"] += end - start
        start = end
    loss = loss_beyond(hit, ((ends.get(key, 0), outcome) for key, outcome in outcomes.items()))
    return dict(restored), loss


def _outcomes(context: Any) -> dict[bytes, Outcome]:
    """By key. Of several tiers, the first that has a key is the one that vLLM reads."""
    outcomes: dict[bytes, Outcome] = {}
    for tier, keys in notes_of(context).asked.items():
        for item in tier.items(keys, context):
            earlier, outcome = outcomes.get(item.name), tier.shelf.outcome(item)
            if outcome and (earlier is None or earlier.fault):
                outcomes[item.name] = outcome
    return outcomes


def _offloader(connector: Any) -> Any:
    """The scheduler's half of the offloading connector, which may be one of several."""
    for each in getattr(connector, "_connectors", [connector]):
        if type(each).__name__ == "OffloadingConnector":
            return each.connector_scheduler
    return None
