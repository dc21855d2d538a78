"""The settings of Dynamo's KV router that suit agents. The simulator routes by the same ones."""

ROUTINGS = ("round-robin", "sticky", "cache-aware", "pooled")

# A token to prefill, against a token of a running request. At 32, a session leaves its worker once
# that has about as many more requests as it can run at once. Dynamo's default is 1, at which one
# long request is enough to send the session elsewhere.
PREFILL_WEIGHT = 32.0
# What a token in each tier is worth, against one that must be computed.
TIER_CREDITS = {"device": 1.0, "host": 0.98, "disk": 0.9}

ROUTER_FLAGS = (
    *("--router-mode", "kv"),
    *("--router-prefill-load-scale", f"{PREFILL_WEIGHT:g}"),
    *("--router-host-cache-hit-weight", f"{TIER_CREDITS['host']:g}"),
    *("--router-disk-cache-hit-weight", f"{TIER_CREDITS['disk']:g}"),
)
