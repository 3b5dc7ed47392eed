"""Conformance: any kernel, through the faults that others' kernels have had."""
