"""The soak: hours of mixed traffic in minutes, with probes and a watch on memory."""
