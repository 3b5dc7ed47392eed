"""Quantized layers in a real model. Only `loading` and what it uses need transformers."""

from qkernels.models.converting import quantize_model
from qkernels.models.summaries import summary

__all__ = ["quantize_model", "summary"]
