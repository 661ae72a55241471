"""Every setting, and how values from flags, files and keyword arguments become one checked `Settings`."""

from aserve.settings.engine import EngineSettings
from aserve.settings.server import Settings
from aserve.settings.values import make_settings

__all__ = ["EngineSettings", "Settings", "make_settings"]
