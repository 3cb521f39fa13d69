"""Causal attention over packed prompts that fills a paged KV cache in the same kernel."""

from .attention import context_attention_unpadded

__all__ = ["context_attention_unpadded"]
