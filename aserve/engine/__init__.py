"""The engine thread: it plans steps, runs them on the device and reports their tokens."""
