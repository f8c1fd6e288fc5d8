"""The keys that the settings give, or call for."""

import ipaddress
import logging

from expertd.engine.protocol.errors import UserError
from expertd.server import state
from expertd.server.keys.key_file import ApiKey, read_key_file
from expertd.server.keys.keyring import Keys
from expertd.server.settings.schema import Settings

log = logging.getLogger(__name__)


def api_keys(settings: Settings) -> list[ApiKey]:
    """What the file says of a key also holds where that is given in another way too."""
    keys = [ApiKey(key.get_secret_value()) for key in settings.api_key]
    keys += read_key_file(settings.api_key_file) if settings.api_key_file else []
    return list({key.secret: key for key in keys}.values())


def read_keys(settings: Settings, address: str) -> Keys:
    """Those that were given, and those that must be made for a server at this address. Raises UserError."""
    root, is_public = settings.state_dir, not ipaddress.ip_address(address).is_loopback
    api = api_keys(settings)
    if is_public and not api and settings.no_api_key:
        log.warning("Anyone who can reach %s can use the model, as --no-api-key asks.", settings.host)
    elif is_public and not api:
        api = [ApiKey(state.api_key(root))]
        log.warning(
            "Other machines can reach %s, so clients must send the API key in %s. "
            "Choose your own with --api-key, or let anyone in with --no-api-key.",
            settings.host,
            root / state.API_KEY_FILE,
        )
    admin = settings.admin_key.get_secret_value() if settings.admin_key else state.admin_key(root)
    metrics = settings.metrics_key.get_secret_value() if settings.metrics_key else None
    secrets = [key.secret for key in api]
    if admin in secrets:
        raise UserError("the admin key is also an API key, so clients could use /admin: change one")
    if metrics in (admin, *secrets):
        raise UserError("the metrics key is also another key, so it would open more: change one")
    return Keys(admin, api, settings.guard_metrics, metrics, settings.share_prefixes)
