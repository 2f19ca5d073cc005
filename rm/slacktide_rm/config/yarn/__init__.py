"""Turns YARN's capacity-scheduler.xml into a configuration file with the same meaning."""

from slacktide_rm.config.yarn.translate import Imported, import_yarn

__all__ = ["Imported", "import_yarn"]
