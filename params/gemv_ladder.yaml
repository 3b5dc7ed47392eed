# Four matrix-vector kernels, from naive to the library's. docs/running.md describes every key.

device: auto
shapes: [4864x896] # Qwen2.5-0.5B's up projection

caches: [cold, hot]
threads: [1, all]
rounds: 20

profiles:
  quick:
    threads: [1]
    rounds: 6
  paper:
    rounds: 100
