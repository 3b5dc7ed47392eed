"""The kernels that the published experiments are about. They are to be read and raced, not used.

Each has a vector form for CPUs and a Triton form.
"""
