"""From a model's text to the parts of a chat reply: reasoning, content and tool calls."""
