"""The parts of the race on agents' conversations."""
