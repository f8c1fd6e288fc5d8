"""The weights in RAM and on disk: reading them ahead, pinning them, and the disk tier."""
