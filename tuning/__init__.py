"""Learns the best cache settings from logged routing."""
