"""Runs warmturn as a worker of NVIDIA Dynamo. Here "the engine" is warmturn's own."""
