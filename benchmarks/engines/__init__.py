"""Replays of the reference workload through vLLM's and SGLang's own schedulers and caches."""

import os

# The engines read these as they are imported. They turn off usage reports and downloads, and keep
# each engine from connecting outward to learn its own address.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
