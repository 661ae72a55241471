"""Speculative decoding.

Verifying k drafts is k + 1 ordinary decodes of one request, which share its context as a prefix. Each of them samples
with the noise of its position, and a draft is accepted if it is the very token that was sampled. So drafts never
change the output, greedy or sampled: they only decide how many tokens a step yields.
"""
