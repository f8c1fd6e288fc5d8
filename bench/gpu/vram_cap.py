"""Makes a large card stand in for a smaller one, by holding the rest of its memory in another process."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

from expertd.engine.protocol.config import GIB, MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Device


@contextmanager
def capped(device: Device, mib: int) -> Iterator[None]:
    """Servers that start within the block find at most `mib` free, before their driver takes its part."""
    if device.emulated:  # each process has an emulated card of its own
        with patch.dict(os.environ, EXPERTD_EMULATED_VRAM_MIB=str(min(mib, device.total // MIB))):
            yield
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as holder:
        holder.submit(hold_all_but, device.name, mib).result()
        yield


def hold_all_but(name: str, mib: int) -> int:
    """Until this process ends. Returns the bytes that are still free."""
    from bench.gpu.card import ggml
    from expertd.engine.worker.loading import devices

    def free() -> int:
        return devices.find_machine(EngineConfig((), name)).devices[0].free

    spare = free() - mib * MIB
    memory = ggml.backend_dev_buffer_type(devices.handles("device")[name])
    for start in range(0, spare, GIB):  # Vulkan limits a buffer's size
        if not ggml.backend_buft_alloc_buffer(memory, min(GIB, spare - start)):
            raise UserError(f"{name} refused its free memory: stop the other programs that use it.")
    return free()
