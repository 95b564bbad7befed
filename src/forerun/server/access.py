"""Access control: API keys and the validation of Host and Origin headers."""

import hmac
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from forerun.protocols.errors import ApiError

API_KEYS_VARIABLE = "FORERUN_API_KEY"
METRICS_KEY_VARIABLE = "FORERUN_METRICS_KEY"


@dataclass(frozen=True)
class AccessPolicy:
    keys: Sequence[str] = ()
    is_exposed: bool = False  # Whether the server is reachable from other machines.
    hosts: Sequence[str] = ()  # Allowed Host names, in addition to localhost.
    origins: Sequence[str] = ()  # Allowed Origin values.
    metrics_key: str | None = None  # Authorizes only reading the server-wide metrics.

    def __post_init__(self) -> None:
        keys = self.keys if self.metrics_key is None else [*self.keys, self.metrics_key]
        if not all(key and key == key.strip() for key in keys):
            raise ValueError("an API key must be non-empty, without surrounding whitespace")
        if self.metrics_key is not None and not self.keys:
            raise ValueError("a metrics key requires API keys; without them /metrics is public")

    @property
    def owners(self) -> list[str]:
        """All owner ids that `authenticate` can return."""
        return [str(self.keys.index(key)) for key in dict.fromkeys(self.keys)] or [""]

    def check_source(self, headers: Mapping[str, str], scheme: str = "http") -> None:
        """Validate the Host and Origin headers.

        A web page can reach a local server through the browser, either with a cross-origin request
        or by DNS rebinding.
        """
        try:
            host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        except ValueError:
            host = ""
        address = _parse_ip_address(host)
        is_known_host = host in ("localhost", *map(str.lower, self.hosts))
        is_allowed_remote_host = self.is_exposed and (self.keys or address)
        if not (is_known_host or is_allowed_remote_host or is_loopback(host)):
            raise ApiError(403, "this Host isn't allowed; see --allow-host", code="invalid_host")
        # The chat page's origin. A rebinding page's also matches, but its Host is rejected above.
        own_origin = f"{scheme}://{headers.get('host')}"
        origin = headers.get("origin", own_origin)
        if origin != own_origin and origin not in self.origins and "*" not in self.origins:
            raise ApiError(
                403, "this Origin isn't allowed; see --allow-origin", code="invalid_origin"
            )

    def authenticate(self, headers: Mapping[str, str]) -> str:
        """Return the owner id: the index of the caller's key, or an empty string without keys."""
        if not self.keys:
            return ""
        matches = [_has_key(headers, key) for key in self.keys]
        if not any(matches):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return str(matches.index(True))

    def get_metrics_owner(self, headers: Mapping[str, str]) -> str | None:
        """Return the owner whose metrics the caller may read, or None for server-wide metrics."""
        if self.metrics_key is not None and _has_key(headers, self.metrics_key):
            return None
        owner = self.authenticate(headers)
        return owner if len(self.owners) > 1 else None


def _has_key(headers: Mapping[str, str], key: str) -> bool:
    """A key is a bearer token, or the `x-api-key` header of Anthropic's API."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    credentials = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(
        hmac.compare_digest(credential.strip().encode("latin-1"), key.encode())
        for credential in credentials
    )


def read_keys(explicit_keys: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    environment_keys = environment.get(API_KEYS_VARIABLE, "").split(",")
    return [*explicit_keys, *(key.strip() for key in environment_keys if key.strip())]


def is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
