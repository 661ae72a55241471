"""The event loop's side of the server: frontend, scheduler and detokenizer."""
