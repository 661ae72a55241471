"""`aserve bench latency`."""

import argparse

from aserve.errors import StartError
from aserve.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    batch_flags = parser.add_argument_group("the batch")
    for names, default, meaning in (
        (["--batch", "--batch-size"], 1, "Requests that run together."),
        (["--input-len"], 1024, "Tokens in each prompt."),
        (["--output-len"], 128, "Tokens that each request generates."),
    ):
        batch_flags.add_argument(
            *names, type=_count, default=default, metavar="N", help=f"{meaning} Default: {default}."
        )


def run(settings: Settings, arguments: argparse.Namespace) -> int:
    from aserve.cli.stopwatch import measure_latency
    from aserve.models.registry import open_served_checkpoint

    batch, input_len, output_len = arguments.batch, arguments.input_len, arguments.output_len
    checkpoint = open_served_checkpoint(settings)
    if checkpoint.pooling:
        raise StartError("This command times generation, but the model pools.")
    prefill_seconds, decode_rate, seconds = measure_latency(settings, checkpoint, batch, input_len, output_len)
    print(f"Batch {batch}, {input_len} tokens in, {output_len} out")
    print(f"Prefill: {batch * input_len / prefill_seconds:10.1f} tokens/s, {1e3 * prefill_seconds:.2f} ms")
    if decode_rate is not None:
        print(f"Decode:  {decode_rate:10.1f} tokens/s, {1e3 * batch / decode_rate:.2f} ms a step (median)")
    print(f"Total:   {batch * (input_len + output_len) / seconds:10.1f} tokens/s, {seconds:.3f} s")
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
