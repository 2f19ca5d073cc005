"""The server's configuration file: reading it, showing it, and making one from YARN's."""

from rm.config.server import ServerConfig, load

__all__ = ["ServerConfig", "load"]
