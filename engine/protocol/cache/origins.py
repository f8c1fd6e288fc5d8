"""The cache's size, policy and share, and where each came from, in the words of the log and of `doctor`."""

from dataclasses import dataclass

from expertd.engine.protocol.cache.target import CacheTarget, Origin
from expertd.engine.protocol.config import MIB, VALUE, CacheSettings, EngineConfig
from expertd.engine.protocol.placement import Placement

_SETTINGS = {"size_mib": "moe_cache_mib", "cpu_share": "moe_cache_cpu_share", "policy": "moe_cache_policy"}


@dataclass(frozen=True)
class CacheOrigins:
    config: EngineConfig
    placement: Placement
    target: CacheTarget
    tuned_by: str  # the job whose result is saved, as it follows "comes from"

    def explain(self, used: CacheSettings) -> list[str]:
        """`used` is what is wanted, fitted to the device."""
        has_share = bool(self.config.moe_cache_cpu_share)
        unused_share = ["The CPU share has no effect while there is no cache."] * has_share
        if not self.placement.cacheable:
            return unused_share
        if not used.size_mib:
            no_cache = "There is no cache, so the CPU computes the experts in RAM."
            return [f"{no_cache} {self._size(used)}", *unused_share]
        part = min(1, used.size_mib * MIB / self.placement.cacheable_bytes)
        size = f"The cache has {used.size_mib} MiB, {part:.0%} of the experts in RAM. {self._size(used)}"
        return [size, self._policy(used), self._share(used)]

    def _size(self, used: CacheSettings) -> str:
        source, asked = self._source("size_mib"), self.target.overrides.size_mib
        if not source and self.config.moe_cache_mib is not None:  # --moe-cache-flexible
            source = f"{self._flag('size_mib')}, and tuning may change it"
            asked = self.config.moe_cache_mib
        if source and asked is not None and used.size_mib != asked:
            why = "does not fit" if used.size_mib < asked else "is too small"
            return f"The size of {asked} MiB {why}. It comes from {source}."
        if source:
            return f"That {'size ' * bool(asked)}comes from {source}."
        if not used.size_mib:
            return "The device has no room for one."
        if used.size_mib < self.placement.cache.size_mib:
            return "That size is the default: all that there is room for."
        if used.size_mib * MIB >= self.placement.cacheable_bytes:
            return "That size is the default: all that the cache can use."
        return (
            "That size is the default: what is left after the KV cache, the compute buffers and a margin of "
            f"{self.placement.margin_mib} MiB."
        )

    def _policy(self, used: CacheSettings) -> str:
        said = f"The cache's policy is {used.policy}."
        if self.target.origins["policy"] == Origin.FLAG and not self.config.moe_cache_policy:
            return f"{said} It goes with the fixed share from {self._flag('cpu_share')}."
        return f"{said} {self._origin('policy')}"

    def _share(self, used: CacheSettings) -> str:
        if used.policy == VALUE:
            said = "The CPU share is not fixed, because the value policy decides who computes each miss."
            return said + self._speed_test()
        said = f"The CPU share is {used.cpu_share:g}."
        if self.target.origins["cpu_share"] == Origin.AUTOMATIC and "cpu_share" in self.target.choices:
            return f"{said} It stayed as it was when the policy was changed."
        if self._source("cpu_share") or not self.placement.speeds:
            return f"{said} {self._origin('cpu_share')}"
        return f"{said} It follows the speeds of the CPU and the link.{self._speed_test()}"

    def _origin(self, name: str) -> str:
        source = self._source(name)
        return f"It comes from {source}." if source else "That is the default."

    def _speed_test(self) -> str:
        if not (speeds := self.placement.speeds):
            return ""
        return (
            f" At start, the CPU computed experts at {speeds.cpu_gibs:.1f} GiB/s "
            f"and the link uploaded them at {speeds.upload_gibs:.1f}."
        )

    def _source(self, name: str) -> str | None:
        """None where expertd chose."""
        return {
            Origin.FLAG: self._flag(name),
            Origin.SAVED: self.tuned_by,
            Origin.PATCH: "a change that was made while the server ran",
            Origin.TRIAL: "a tuning job that is trying it",
        }.get(self.target.origins[name])

    def _flag(self, name: str) -> str:
        setting = _SETTINGS[name]
        return self.config.sources.get(setting, f"--{setting.replace('_', '-')}")
