"""Adapters that run warmturn inside other systems: vLLM, SGLang and NVIDIA Dynamo.

Nothing here imports one of those systems until its adapter is used.
"""
