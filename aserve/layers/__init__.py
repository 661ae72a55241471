"""The parts that models are described with. Each reads its own tensors from the checkpoint."""
