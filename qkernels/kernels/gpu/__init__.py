"""The Triton kernels. Their layout, configs and tuning table need no Triton."""
