"""The models that can be served: a folder's and a preset file's, or else the Hugging Face cache's."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from expertd.engine.protocol.errors import UserError
from expertd.server.router.folders import models_in
from expertd.server.settings.presets import SHARED, Keys, Preset, read_presets
from expertd.server.settings.schema import Settings


@dataclass(frozen=True)
class Listing:
    name: str  # empty for a model that is served alone, which answers to any name
    preset: Preset
    mistake: str | None = None  # in its preset: it is listed, and does not load
    is_twin: bool = False  # an earlier listing has the same weights

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.preset.settings.aliases


def list_models(settings: Settings, flagged: Collection[str] = ()) -> list[Listing]:
    """`flagged` are the settings that came from the command line, and so beat a preset. Raises UserError."""
    if settings.model:
        return [Listing("", Preset(settings))]
    settings, flagged = settings.model_copy(update={"alias": None}), set(flagged) - {"alias"}
    found = models_in(settings.models_dir) if settings.models_dir else {}
    if not (settings.models_dir or settings.models_preset):
        found = dict(_in_cache())
    sections = read_presets(path) if (path := settings.models_preset) else {}
    shared = Preset(settings).overlaid(sections.pop(SHARED, {}), f"[{SHARED}] in {path}", flagged)
    spelled = {name.lower(): name for name in found}
    own = {
        spelled.get(name.lower(), name) if name not in found else name: sections[name] for name in sections
    }

    listings: list[Listing] = []
    for name in dict.fromkeys([*own, *found]):  # so a section has the state folder of a single MODEL
        try:
            preset = shared.overlaid(found.get(name, {}), name, flagged)
            preset = preset.overlaid(own.get(name, {}), f"[{name}] in {path}", flagged)
            if not preset.settings.model:
                preset = preset.overlaid(_as_repo(name, path), name, flagged)
        except UserError as error:
            listings.append(Listing(name, Preset(settings), str(error)))
        else:
            is_twin = any(_weights(each.preset) == _weights(preset) for each in listings)
            listings.append(Listing(name, preset, is_twin=is_twin))
    _check_names(listings)
    shown = (each for each in listings if each.name in own or not _is_hidden(each, listings))
    return sorted(shown, key=lambda each: each.name.lower())


def _in_cache() -> Iterator[tuple[str, Keys]]:
    from expertd.engine.models.catalog import cached_models  # a single model needs no hub client here

    return ((model.name, {"model": model.name}) for model in cached_models())


def _as_repo(name: str, path: Path | None) -> Mapping[str, str]:
    if "/" not in name:
        raise UserError(f"[{name}] in {path} names no model: add a line model = PATH, or hf = OWNER/NAME")
    return {"model": name}


def _weights(preset: Preset) -> tuple[str, str | None]:
    return (preset.settings.model or "").lower(), preset.settings.hf_file


def _is_hidden(listing: Listing, listings: list[Listing]) -> bool:
    others = (other.preset for other in listings if other is not listing)
    return any(other.hides_source and _weights(other) == _weights(listing.preset) for other in others)


def _check_names(listings: list[Listing]) -> None:
    owners = {listing.name: listing.name for listing in listings}
    for listing in listings:
        for alias in listing.aliases:
            if (owner := owners.setdefault(alias, listing.name)) != listing.name:
                raise UserError(f"the alias {alias} of {listing.name} already names {owner}: change it")
