"""The server's configuration file: reading it, showing it, and making one from YARN's."""

from rm.config.server import ServerConfig, TlsFiles, load

__all__ = ["ServerConfig", "TlsFiles", "load"]
