"""How a product of a few rows with a matrix is divided among programs."""

from typing import NamedTuple

from aserve.kernels.launch import Chip, cdiv


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1  # Tiles of weights in flight. For one row: those loaded while the kernel before still runs.
    splits: int = 1  # Programs that share each output's sum, so that narrow matrices still fill the chip.

    def programs(self, rows: int, width: int) -> int:
        return cdiv(rows, self.rows) * cdiv(width, self.outputs)

    def filling(self, rows: int, width: int, row_bytes: int, device: Chip) -> "Tiling":
        """Split along the sum until every multiprocessor has a program."""
        return self._replace(splits=max(min(device.num_sms // self.programs(rows, width), row_bytes // 512), 1))


# Depths are in bytes. A program that has a multiprocessor to itself must keep many loads in flight.
_HOPPER_TILES = (
    Tiling(64, 64, 256, warps=4, stages=6),
    Tiling(128, 64, 128, warps=4, stages=8),
    Tiling(128, 128, 128, warps=8, stages=6),
)
_LONG_SUM = 8192  # Splitting such a sum is cheaper than having two programs read each weight.


def one_wave(rows: int, width: int, depth: int, element_size: int, device: Chip) -> Tiling | None:
    """For more than 64 rows on Hopper: the smallest tile whose programs all run at once, if there is one."""
    for tile in _HOPPER_TILES[depth > _LONG_SUM :]:
        if tile.programs(rows, width) <= device.num_sms:
            return tile._replace(depth=tile.depth // element_size).filling(rows, width, depth * element_size, device)
    return None
