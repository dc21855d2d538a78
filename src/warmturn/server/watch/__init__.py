"""What an operator sees: the request log, the metrics and the dashboard.

When a reply ends, its `Report` goes to three observers, in this order:

- `request_log` writes one line to the request log.
- `metrics` updates the Prometheus metrics.
- `dashboard` keeps each tenant's latest sessions and misses.

When someone asks for the metrics or the dashboard, through a route in `warmturn.server.monitoring`:

- `status_poller` fetches the engine's status.
- `page` builds the dashboard's HTML from page.html, page.css and page.js.
"""
