"""Reads traces of requests, and makes them up."""
