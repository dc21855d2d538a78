"""The settings of Dynamo's KV router that suit agents. The simulator routes by the same ones."""

ROUTINGS = ("round-robin", "sticky", "cache-aware", "pooled")

# How much the router charges for a token to prefill, where a token of a running request costs 1.
# At 32, a session stays with its worker until that worker has about 32 more requests than another,
# which is one full batch. At Dynamo's default of 1, one long request sends the session elsewhere.
PREFILL_WEIGHT = 32.0
# The fraction of a token's prefill that the router counts as saved, by the tier that holds it.
TIER_CREDITS = {"device": 1.0, "host": 0.98, "disk": 0.9}

ROUTER_FLAGS = (
    *("--router-mode", "kv"),
    *("--router-prefill-load-scale", f"{PREFILL_WEIGHT:g}"),
    *("--router-host-cache-hit-weight", f"{TIER_CREDITS['host']:g}"),
    *("--router-disk-cache-hit-weight", f"{TIER_CREDITS['disk']:g}"),
)
