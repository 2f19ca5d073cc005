"""This package reads the server's configuration file, shows it, and makes one from YARN's."""

from slacktide_rm.config.server import ServerConfig, TlsFiles, load
from slacktide_rm.config.warnings import load_and_warn

__all__ = ["ServerConfig", "TlsFiles", "load", "load_and_warn"]
