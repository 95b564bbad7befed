"""A drop-in replacement for transformers' `generate`."""

from forerun.hf.decoding import decode, generate

__all__ = ["decode", "generate"]
