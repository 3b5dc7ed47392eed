"""What a kernel's author calls: `check`, `compare` and `regressions`."""
