"""`aserve build-kernels`."""

import argparse

from aserve.settings import Settings


def run(settings: Settings, arguments: argparse.Namespace) -> int:
    from aserve.engine.startup.prebuild import build_kernels
    from aserve.models.registry import open_served_checkpoint

    print(*build_kernels(settings, open_served_checkpoint(settings)), sep="\n")
    return 0
