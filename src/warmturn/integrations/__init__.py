"""Adapters that put warmturn inside other systems. Each imports its host only when it is used."""
