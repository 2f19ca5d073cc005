"""This package turns YARN's capacity-scheduler.xml into a file with the same meaning."""

from slacktide_rm.config.yarn.translate import Translation, import_yarn

__all__ = ["Translation", "import_yarn"]
