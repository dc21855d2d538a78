"""Packs stored objects without loss, by coding their numbers' exponents in fewer bits.

codecs          the two codecs as the executor uses them, and which tier uses which; start here
runs            which bytes of an object hold which type of number
byte_planes     the codec for the CPU and for all durable objects: zstd on each byte of a number
exponents       the codec for a GPU's own memory and its host tier, in torch operations
kernels         Triton's kernels, with which a CUDA device unpacks that codec faster
device_tier     the packed tier, whose objects lie in pages of the device's pool
calibration     how fast this machine unpacks
"""
