"""warmturn as a worker of NVIDIA Dynamo."""
