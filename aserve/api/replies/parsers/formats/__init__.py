"""The wire formats of tool calls, each a `ToolFormat`. `registry.py` names them."""
