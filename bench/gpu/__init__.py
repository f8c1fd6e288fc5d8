"""The parts of bench/gpu-check."""
