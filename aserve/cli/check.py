"""`aserve check`."""

import argparse

from aserve.settings import Settings


def run(settings: Settings, arguments: argparse.Namespace) -> int:
    from aserve.engine.startup.preview import preview
    from aserve.models.registry import open_checkpoint

    print(*preview(settings, open_checkpoint(settings.model, settings.revision)), sep="\n")
    return 0
