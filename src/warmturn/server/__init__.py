"""The HTTP server: one module for each API dialect, over one generation path."""
