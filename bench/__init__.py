"""Measurements of aserve. Run each from the repository's root, as `python -m bench.NAME --help`."""
