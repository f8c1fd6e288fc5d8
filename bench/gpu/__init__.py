"""The parts of bench/gpu-check and bench/vulkan-check."""
