"""Holds and moves the bytes of cached state. It has no policy: the cache tells it what to do.

executor           carries out the cache's commands, on io_threads and copy_streams; start here
device_pool        the device's pages and slots, as tensors
gathering          cuts a copy to or from a GPU into a few large transfers
rounded_snapshots  rounds a slot's state to an int8 snapshot, and back
tier               what a lower tier must implement
host, disk         the two local lower tiers
remote/            the remote tier, in Redis, Valkey, Mooncake, InfiniStore or LMCache
packing/           the codecs, and the packed tier on the device
extents            an object's bytes in memory
format             the bytes of a stored object
parts              tells one rank's part of an object from another's
inventory          reads a cache folder from outside, for `warmturn cache`
names              the models' names, which that command shows
keyed/             the disk and remote tiers as the vLLM and SGLang plug-ins use them
"""
