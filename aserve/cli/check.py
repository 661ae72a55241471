"""`aserve check`."""

import argparse
from dataclasses import replace

from aserve.errors import StartError
from aserve.settings import Settings
from aserve.settings.convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    card_flags = parser.add_argument_group("a GPU that is not here")
    card_flags.add_argument(
        "--card-memory", type=_positive, metavar="GB", help="Plan for GPUs of this size, such as 24."
    )
    card_flags.add_argument(
        "--card-capability", type=_positive, metavar="X", help="Their compute capability, such as 8.6. Default: 9.0."
    )


def run(settings: Settings, arguments: argparse.Namespace) -> int:
    from aserve.api.served_model import check_text_settings, load_served_model

    check_text_settings(settings)
    if arguments.card_capability and not arguments.card_memory:
        raise StartError("--card-capability needs --card-memory.")

    from aserve.engine.startup.card import Card
    from aserve.engine.startup.preview import check_stored_weights, preview
    from aserve.models.registry import open_served_checkpoint

    checkpoint = open_served_checkpoint(settings)
    card = arguments.card_memory and Card.of_size(arguments.card_memory, arguments.card_capability or 9.0)
    plan, lines = preview(settings, checkpoint, card)
    is_unchecked = checkpoint.has_only_configs and not settings.tokenizer_path
    load_served_model(replace(settings, skip_tokenizer_init=True) if is_unchecked else settings, checkpoint)
    print(*lines, *check_stored_weights(settings, checkpoint, plan), sep="\n")
    return 0


def _positive(text: str) -> float:
    number = convert(text.lower().removesuffix("gb"), float)
    if number is None or number <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number
