"""Constrained output: every spelling of a grammar, compiled by llguidance into per-request token masks."""

from aserve.api.grammar.compiler import GrammarCompiler
from aserve.api.grammar.spec import MAX_GRAMMAR_CHARACTERS, GrammarSpec

__all__ = ["MAX_GRAMMAR_CHARACTERS", "GrammarCompiler", "GrammarSpec"]
