"""HSTU attention over jagged batches: SiLU of the scores under a mask, with no softmax."""

from .attention import delta_hstu_mha, hstu_mha

__all__ = ["delta_hstu_mha", "hstu_mha"]
