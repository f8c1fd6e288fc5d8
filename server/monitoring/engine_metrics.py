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
        yield counter("cache_misses", "Experts not found in the cache, by who computed them.", misses)
        yield counter(
            "cpu_share_seconds", "Time that the CPU spent on its share of the misses.", t.share_ns / 1e9
        )
        yield counter(
            "cpu_share_bytes", "Weights that the CPU read for its share of the misses.", t.share_bytes
        )
        yield counter(
            "cpu_uncached_seconds",
            "Time that the CPU spent on experts outside the cache.",
            t.uncached_ns / 1e9,
        )
        yield counter(
            "cpu_uncached_bytes", "Weights that the CPU read for experts outside the cache.", t.uncached_bytes
        )
        yield counter(
            "upload_bytes", "Experts uploaded: decode by cache lookups, prefill by large batches.", uploads
        )
        yield counter("upload_timed_bytes", "Bytes in the timed sample of uploads.", t.timed_bytes)
        yield counter("upload_timed_seconds", "Time of the timed sample of uploads.", t.timed_ns / 1e9)
        yield counter("cache_reload_bytes", "Hot experts uploaded again after a change.", totals.reload_bytes)
        yield counter("cache_reload_seconds", "Time of uploading hot experts again.", totals.reload_ns / 1e9)
        yield counter(
            "measuring_seconds", "Time that the engine spent counting and recording.", totals.meter_ns / 1e9
        )
        bandwidth = self._bandwidth.read(t)
        yield gauge("upload_bandwidth_bytes_per_second", "Speed of recent timed uploads.", bandwidth)
        yield gauge("cache_slots", "Experts that the cache can hold.", totals.slots)
        yield gauge("cache_slots_filled", "Experts that the cache holds.", totals.slots_filled)

    def _decoding(self) -> Iterator[Metric]:
        d = self._engine.counters.decoding()
        yield counter("decode_tokens", "Tokens from decode steps, a tuning job's too.", d.tokens)
        yield counter("decode_seconds", "Time of decode steps, without sampling.", d.ns / 1e9)
        yield counter("decode_cpu_seconds", "Of that, the CPU's time on experts.", d.cpu_ns / 1e9)
        yield counter("decode_upload_bytes", "Experts uploaded in decode steps.", d.upload_bytes)

    def _prefilling(self) -> Iterator[Metric]:
        counters = self._engine.counters
        p, totals = counters.prefilling(), counters.totals()
        yield counter("prefill_tokens", "Prompt tokens computed, a tuning job's too.", p.tokens)
        yield counter("prefill_seconds", "Time of prefill steps.", p.ns / 1e9)
        yield counter("prefill_cpu_seconds", "Of that, the CPU's time on experts.", p.cpu_ns / 1e9)
        yield counter("prefill_cpu_bytes", "Weights that the CPU read in that time.", p.cpu_bytes)
        meaning = "Of prefill, the time for which a large batch awaited its experts."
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
        yield gauge("phase_upload_bandwidth_bytes_per_second", "Speed of recent timed uploads.", speeds)
        yield counter(
            "upload_staged_bytes", "Pageable experts sent through pinned memory.", totals.staged_bytes
        )
        yield counter("upload_pipelined_bytes", "Experts sent ahead of their layer.", totals.pipelined_bytes)
        yield counter("cache_restored_bytes", "Experts put back into borrowed slots.", decode.restored_bytes)
        yield counter("cache_divided_bytes", "The link's parts of the CPU's misses.", totals.divided_bytes)
        yield counter("cache_admitted_bytes", "Misses uploaded in the background.", totals.prefetched_bytes)
        meaning = "Time for which steps awaited those uploads."
        yield counter("cache_admission_wait_seconds", meaning, totals.prefetch_wait_ns / 1e9)

    def _memory(self) -> Iterator[Metric]:
        vram, moving = self._engine.vram, self._engine.counters.moving()
        uses = by("use", weights=vram.weights, kv=vram.kv, buffers=vram.buffers, cache=vram.cache)
        yield gauge("vram_bytes", "What the engine holds on its devices.", uses)
        yield gauge("kv_cache_allocated_tokens", "Tokens that the KV cache has room for now.", vram.kv_tokens)
        yield gauge("prefill_chunk_tokens", "Tokens that the buffers have room for now.", vram.chunk_tokens)
        yield counter("memory_moves", "Times that memory changed its use.", moving.moves)
        yield counter(
            "memory_move_seconds", "Time of those moves, refilling the cache included.", moving.ns / 1e9
        )

    def _disk(self) -> Iterator[Metric]:
        t, is_running = self._engine.counters.totals(), bool(self._engine.pid)
        read = by("phase", decode=t.disk_decode_bytes, prefill=t.disk_prefill_bytes)
        waited = by("phase", decode=t.disk_decode_wait_ns / 1e9, prefill=t.disk_prefill_wait_ns / 1e9)
        yield counter("disk_read_bytes", "Experts read from disk, because RAM holds only some.", read)
        yield counter("disk_wait_seconds", "Time for which steps awaited those.", waited)
        held, room = (t.ram_held_bytes, t.ram_room_bytes) if is_running else (0, 0)
        yield gauge("expert_ram_bytes", "What RAM holds of those experts.", held)
        yield gauge("expert_ram_limit_bytes", "The most that it may hold just now.", room)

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
        yield gauge(
            "engine_up", "1 while the engine can serve.", (engine.ready or asleep) and not self._has_failed()
        )
        yield gauge("engine_asleep", "1 while it sleeps, which counts as up.", asleep)
        yield counter("engine_restarts", "Times that the engine was started again.", engine.restarts)
        yield gauge("num_requests_running", "Requests in prefill or decode.", load.running)
        yield gauge("num_requests_waiting", "Requests in the queue.", load.waiting)
        yield gauge("kv_cache_usage_perc", "KV pool in use; 1 is all of it.", load.kv_used_fraction)
        meaning = "Of the engine's last few seconds of work, the part spent waiting for a core."
        yield gauge("engine_core_wait_ratio", meaning, engine.core_wait)
        yield gauge("cpu_contended", "1 while that part is above --contention-limit.", engine.contended)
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
        yield gauge("draft_length", "The draft length chosen for the last step.", drafting.length)
        meaning = "The recent chance that a drafted token is accepted, once those before it are."
        yield gauge("draft_acceptance_ratio", meaning, drafting.acceptance)
        costs: dict[Labels, float] = {
            (("streams", str(streams)), ("tokens", str(tokens))): seconds
            for (streams, tokens), seconds in drafting.step_seconds.items()
        }
        yield gauge("draft_step_seconds", "A decode step, drafting included, by batch size.", costs)

    def _settings(self) -> Iterator[Metric]:
        cache, placement = self._engine.cache, self._engine.placement
        yield gauge("cache_size_bytes", "The cache size in force.", cache.size_mib * MIB)
        yield gauge("cpu_share_ratio", "The CPU share in force.", cache.cpu_share)
        yield gauge("cache_policy_info", "The policy in force.", {(("policy", cache.policy),): 1})
        yield gauge("experts_pinned", "1 if the host's experts are all in pinned memory.", placement.pinned)
        yield gauge("experts_pinned_ratio", "The pinned part of their bytes.", placement.pinned_part)


def _major_faults(pid: int) -> int:
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
    return int(after_name.split()[9])
