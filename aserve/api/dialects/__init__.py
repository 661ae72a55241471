"""One module for each way to ask. Each reads a request into jobs, and words their output."""
