"""What the server tells the outside about its cache: counters, KV events and traces."""
