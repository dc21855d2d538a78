"""The one generation path, which the routes and the Python API share."""
