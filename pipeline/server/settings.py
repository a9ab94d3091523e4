"""The flags of `strata serve`, and the socket that they ask for."""

import ipaddress
import socket
from dataclasses import dataclass, field

from strata.shm.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    no_api_key: bool = False
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: int = 16 << 20
    queue: int = 128  # requests beyond the engine's slots
    ping_s: float = 10.0
    explain_cache: bool = False
    logs_requests: bool = True
    patience_s: float = 60.0  # with a client that sends or reads nothing
    idle_s: float = 75.0  # longer than clients keep an idle connection, so they close it first

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise InputError("the API key must be printable ASCII without spaces, and not empty")
        if key and self.no_api_key:
            raise InputError("give an API key or --no-api-key, not both")
        if not (self.is_local or key or self.no_api_key):
            raise InputError(
                f"--host {self.host!r} may be reached from other machines: give --api-key-file or --api-key, "
                "or --no-api-key to let anyone there use the model"
            )

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(settings: Settings) -> socket.socket:
    """Called before the model loads, so that a port in use shows at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {settings.host} port {settings.port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
