"""The engine's figures as Prometheus metrics. They are read at each scrape, and never wait for a step."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from prometheus_client import Metric
from prometheus_client.registry import Collector

from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.counters import CacheStats
from expertd.server.monitoring.families import Labels, by, counter, gauge

RECENT_SECONDS = 60


class RecentBandwidth:
    """Timed bytes over timed seconds, for about the last minute in which there were any."""

    def __init__(self) -> None:
        self._readings = deque([(0.0, CacheStats())])

    def read(self, stats: CacheStats) -> float:
        now = time.monotonic()
        if stats.timed_ns > self._readings[-1][1].timed_ns:
            self._readings.append((now, stats))
            while len(self._readings) > 2 and self._readings[1][0] < now - RECENT_SECONDS:
                self._readings.popleft()
        recent = self._readings[-1][1].minus(self._readings[0][1])
        return recent.timed_bytes / recent.timed_ns * 1e9 if recent.timed_ns else 0.0


class EngineCollector(Collector):
    def __init__(self, engine: Engine, has_failed: Callable[[], bool]) -> None:
        self._engine, self._has_failed = engine, has_failed
        self._bandwidth = RecentBandwidth()
        self._prefill_bandwidth = RecentBandwidth()
        self._faults: dict[int, int] = {}  # by engine process, so that a restart loses none

    def collect(self) -> Iterator[Metric]:
        yield from self._lookups()
        yield from self._decoding()
        yield from self._prefilling()
        yield from self._phases()
        yield from self._memory()
        yield from self._disk()
        yield from self._layers()
        yield from self._process()
        yield from self._drafts()
        if self._engine.loaded:
            yield from self._settings()

    def _lookups(self) -> Iterator[Metric]:
        t, totals = self._engine.counters.stats(), self._engine.counters.totals()
        misses = by("handled", upload=t.upload_misses, cpu=t.cpu_misses)
        uploads = by("phase", decode=t.decode_upload_bytes, prefill=t.prefill_upload_bytes)
        yield counter("cache_hits", "Experts found in the cache.", t.hits)
        yield counter("cache_misses", "Experts not found, and so uploaded or computed by the CPU.", misses)
        meaning = "Time that the CPU spent on its share of the misses."
        yield counter("cpu_share_seconds", meaning, t.share_ns / 1e9)
        meaning = "Weights that the CPU read for its share of the misses."
        yield counter("cpu_share_bytes", meaning, t.share_bytes)
        meaning = "The CPU's time on experts that bypass the cache, as all do when its size is 0."
        yield counter("cpu_uncached_seconds", meaning, t.uncached_ns / 1e9)
        meaning = "Weights that the CPU read for experts that bypass the cache."
        yield counter("cpu_uncached_bytes", meaning, t.uncached_bytes)
        meaning = "Experts uploaded, for the cache's misses or for larger batches."
        yield counter("upload_bytes", meaning, uploads)
        yield counter("upload_timed_bytes", "Bytes in the timed sample of uploads.", t.timed_bytes)
        yield counter("upload_timed_seconds", "Time of the timed sample of uploads.", t.timed_ns / 1e9)
        meaning = "Experts uploaded again after a change of settings or a move of memory."
        yield counter("cache_reload_bytes", meaning, totals.reload_bytes)
        meaning = "Time of refilling the cache after a change of settings."
        yield counter("cache_reload_seconds", meaning, totals.reload_ns / 1e9)
        meaning = "Time that the engine spent counting, timing and recording."
        yield counter("measuring_seconds", meaning, totals.meter_ns / 1e9)
        bandwidth = self._bandwidth.read(t)
        meaning = "Speed of the last minute of timed uploads, or 0 before the first."
        yield gauge("upload_bandwidth_bytes_per_second", meaning, bandwidth)
        yield gauge("cache_slots", "Experts that the cache can hold.", totals.slots)
        yield gauge("cache_slots_filled", "Experts that the cache holds.", totals.slots_filled)

    def _decoding(self) -> Iterator[Metric]:
        d = self._engine.counters.decoding()
        meaning = "Tokens from decode steps. A reply's first token comes from prefill."
        yield counter("decode_tokens", meaning, d.tokens)
        yield counter("decode_seconds", "Time of decode steps, without sampling and drafting.", d.ns / 1e9)
        yield counter("decode_cpu_seconds", "The CPU's time on experts in decode steps.", d.cpu_ns / 1e9)
        yield counter("decode_upload_bytes", "Experts uploaded in decode steps.", d.upload_bytes)

    def _prefilling(self) -> Iterator[Metric]:
        counters = self._engine.counters
        p, totals = counters.prefilling(), counters.totals()
        yield counter("prefill_tokens", "Prompt tokens that were computed, and not reused.", p.tokens)
        yield counter("prefill_seconds", "Time of prefill steps.", p.ns / 1e9)
        yield counter("prefill_cpu_seconds", "The CPU's time on experts in prefill steps.", p.cpu_ns / 1e9)
        meaning = "Experts' weights that the CPU read in prefill steps."
        yield counter("prefill_cpu_bytes", meaning, p.cpu_bytes)
        meaning = "Time that large batches waited for their experts to arrive."
        yield counter("prefill_upload_wait_seconds", meaning, totals.prompt_wait_ns / 1e9)
        yield counter("prefill_upload_bytes", "Experts uploaded in prefill steps.", p.upload_bytes)

    def _phases(self) -> Iterator[Metric]:
        """As in upload_bytes: decode is the cache's lookups, and prefill the larger batches."""
        counters = self._engine.counters
        decode, prefill, totals = counters.stats(), counters.large_batches(), counters.totals()
        for name, meaning, field, unit in (
            ("cpu_share_seconds", "The CPU's time on its share", "share_ns", 1e-9),
            ("cpu_share_bytes", "Weights that the CPU read for its share", "share_bytes", 1),
            ("upload_timed_seconds", "Time of the timed uploads", "timed_ns", 1e-9),
            ("upload_timed_bytes", "Bytes in the timed uploads", "timed_bytes", 1),
        ):
            values = by("phase", decode=getattr(decode, field) * unit, prefill=getattr(prefill, field) * unit)
            yield counter(f"phase_{name}", f"{meaning}, by phase.", values)
        speeds = by(
            "phase", decode=self._bandwidth.read(decode), prefill=self._prefill_bandwidth.read(prefill)
        )
        meaning = "Speed of the last minute of timed uploads, by phase."
        yield gauge("phase_upload_bandwidth_bytes_per_second", meaning, speeds)
        meaning = "Unpinned experts uploaded through a pinned buffer."
        yield counter("upload_staged_bytes", meaning, totals.staged_bytes)
        meaning = "Experts uploaded ahead of their layer."
        yield counter("upload_pipelined_bytes", meaning, totals.pipelined_bytes)
        meaning = "Experts uploaded again because a prompt had borrowed their slots."
        yield counter("cache_restored_bytes", meaning, decode.restored_bytes)
        meaning = "The uploaded parts of misses that were divided with the CPU."
        yield counter("cache_divided_bytes", meaning, totals.divided_bytes)
        meaning = "Misses that the CPU computed, and that were then uploaded in the background."
        yield counter("cache_admitted_bytes", meaning, totals.prefetched_bytes)
        meaning = "Time that steps waited for background uploads."
        yield counter("cache_admission_wait_seconds", meaning, totals.prefetch_wait_ns / 1e9)

    def _memory(self) -> Iterator[Metric]:
        vram, moving = self._engine.vram, self._engine.counters.moving()
        uses = by("use", weights=vram.weights, kv=vram.kv, buffers=vram.buffers, cache=vram.cache)
        yield gauge("vram_bytes", "What the engine holds on its devices, without the driver's own.", uses)
        yield gauge("kv_cache_allocated_tokens", "Tokens that the KV cache has room for now.", vram.kv_tokens)
        meaning = "Tokens of a prompt that one batch can take now."
        yield gauge("prefill_chunk_tokens", meaning, vram.chunk_tokens)
        yield counter("memory_moves", "Times that VRAM was moved from one use to another.", moving.moves)
        meaning = "Time of moving VRAM, refilling the cache included."
        yield counter("memory_move_seconds", meaning, moving.ns / 1e9)

    def _disk(self) -> Iterator[Metric]:
        t, is_running = self._engine.counters.totals(), bool(self._engine.pid)
        read = by("phase", decode=t.disk_decode_bytes, prefill=t.disk_prefill_bytes)
        waited = by("phase", decode=t.disk_decode_wait_ns / 1e9, prefill=t.disk_prefill_wait_ns / 1e9)
        yield counter("disk_read_bytes", "Experts read from disk, because RAM holds only some.", read)
        yield counter("disk_wait_seconds", "Time that steps stood still for the disk.", waited)
        held, room = (t.ram_held_bytes, t.ram_room_bytes) if is_running else (0, 0)
        yield gauge("expert_ram_bytes", "The experts that RAM holds, of a model that is larger.", held)
        meaning = "The most experts that RAM may hold. It falls when other programs need RAM."
        yield gauge("expert_ram_limit_bytes", meaning, room)

    def _layers(self) -> Iterator[Metric]:
        layers = self._engine.counters.layers()

        def each(field: str, *labels: tuple[str, str], unit: float = 1) -> dict[Labels, float]:
            return {(("layer", str(i)), *labels): getattr(t, field) * unit for i, t in layers.items()}

        misses = each("upload_misses", ("handled", "upload")) | each("cpu_misses", ("handled", "cpu"))
        uploads = each("decode_upload_bytes", ("phase", "decode"))
        uploads |= each("prefill_upload_bytes", ("phase", "prefill"))
        for name, values in {
            "cache_hits": each("hits"),
            "cache_misses": misses,
            "cpu_share_seconds": each("share_ns", unit=1e-9),
            "cpu_share_bytes": each("share_bytes"),
            "upload_bytes": uploads,
            "upload_timed_bytes": each("timed_bytes"),
            "upload_timed_seconds": each("timed_ns", unit=1e-9),
        }.items():
            yield counter(f"layer_{name}", f"expertd_{name}_total, by layer.", values)
        filled = self._engine.counters.filled_by_layer()
        held: dict[Labels, float] = {(("layer", str(i)),): filled[i] for i in layers}
        yield gauge("layer_cache_slots_filled", "expertd_cache_slots_filled, by layer.", held)

    def _process(self) -> Iterator[Metric]:
        engine, load, asleep = self._engine, self._engine.load, self._engine.sleep.asleep
        meaning = "1 while the model can serve, as /health says."
        yield gauge("engine_up", meaning, (engine.ready or asleep) and not self._has_failed())
        yield gauge("engine_asleep", "1 while the engine sleeps, which counts as up.", asleep)
        yield counter("engine_restarts", "Attempts to start the engine again.", engine.restarts)
        yield gauge("num_requests_running", "Requests in prefill or decode.", load.running)
        yield gauge("num_requests_waiting", "Requests in the queue.", load.waiting)
        meaning = "The part of the context that running requests hold, from 0 to 1."
        yield gauge("kv_cache_usage_perc", meaning, load.kv_used_fraction)
        meaning = "The part of the engine's last few seconds of work in which it waited for a core."
        yield gauge("engine_core_wait_ratio", meaning, engine.core_wait)
        meaning = "1 while the wait for a core is above --contention-limit."
        yield gauge("cpu_contended", meaning, engine.contended)
        resident = 0
        if pid := engine.pid:
            with suppress(psutil.Error, OSError):  # it may have just died
                resident, self._faults[pid] = psutil.Process(pid).memory_info().rss, _major_faults(pid)
        yield gauge("engine_resident_memory_bytes", "The engine's memory in RAM.", resident)
        meaning = "Pages that the engine had to read from disk. While this rises, uploads look slow."
        yield counter("engine_major_page_faults", meaning, sum(self._faults.values()))

    def _drafts(self) -> Iterator[Metric]:
        if not (drafting := self._engine.drafting):
            return
        yield counter("spec_decode_num_draft_tokens", "Tokens drafted.", drafting.drafted)
        yield counter("spec_decode_num_accepted_tokens", "Drafted tokens kept.", drafting.accepted)
        yield gauge("draft_length", "The draft length planned for the last step.", drafting.length)
        meaning = "The recent chance that a drafted token is accepted, once those before it are."
        yield gauge("draft_acceptance_ratio", meaning, drafting.acceptance)
        costs: dict[Labels, float] = {
            (("streams", str(streams)), ("tokens", str(tokens))): seconds
            for (streams, tokens), seconds in drafting.step_seconds.items()
        }
        meaning = "A decode step's recent time with drafting, by streams and tokens checked."
        yield gauge("draft_step_seconds", meaning, costs)

    def _settings(self) -> Iterator[Metric]:
        cache, placement = self._engine.cache, self._engine.placement
        meaning = "The cache's size as it is set. It holds less while it lends VRAM."
        yield gauge("cache_size_bytes", meaning, cache.size_mib * MIB)
        yield gauge("cpu_share_ratio", "The CPU share in force.", cache.cpu_share)
        meaning = "Always 1. Its label names the policy in force."
        yield gauge("cache_policy_info", meaning, {(("policy", cache.policy),): 1})
        yield gauge("experts_pinned", "1 if all the experts in RAM are pinned.", placement.pinned)
        meaning = "The pinned part of the experts in RAM, by bytes."
        yield gauge("experts_pinned_ratio", meaning, placement.pinned_part)


def _major_faults(pid: int) -> int:
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
    return int(after_name.split()[9])
