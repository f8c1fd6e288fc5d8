"""Speaks to clients and operators: HTTP routes, metrics, settings and the command line."""
