"""Linear layers, in float and in W8A8."""
