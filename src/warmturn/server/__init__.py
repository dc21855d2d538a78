"""The HTTP server. It puts OpenAI's and Anthropic's APIs in front of `warmturn.api`.

`address` opens the listening socket, and `run` starts uvicorn on it and shuts it down. A request
then passes through the modules in this order:

- `connections` gives each connection its deadlines, and caps how many are open.
- `middleware` refuses requests from web pages that `sites` does not allow, and slows floods.
- `app` has the routes. `access` maps the request's API key to a tenant.
- `handler` takes the request from there to its response, using all the modules below.
- `body` reads and parses the body, while `quota` limits the bytes and requests that are open.
- `preparation` has the worker threads on which requests are parsed, rendered and tokenised.
- `hints` reads the session id, and whether the request may be cached.
- `dialects/` validates the request, starts the generation, and later formats the reply.
- `chunk_queue` carries the generated chunks from the engine's thread back to the event loop.
- `watch/` records the finished reply, for the log, the metrics and the dashboard.

Beside that path, `monitoring` has the routes of the metrics and the dashboard, `model_cards` writes
/v1/models, and `openapi` writes /openapi.json. `throttle` keeps the server's own work from starving
the engine of the GIL.
"""
