"""Writes llguidance's grammar for a reply: from a call format, JSON schemas, or a client's GBNF."""
