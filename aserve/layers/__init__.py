"""The parts that models are described with. Each allocates its tensors and declares where they load from."""
