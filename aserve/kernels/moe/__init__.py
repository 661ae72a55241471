"""Mixtures of experts: the router and the fused experts."""
