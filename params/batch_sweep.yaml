# Speedup over a dense matmul, from one token to a long prompt. docs/running.md describes every key.

device: auto
shapes: [4096x4096]

formats: [q4_0]
m: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048]
rounds: 6
batch_rounds: 6

profiles:
  quick:
    shapes: [2048x2048]
    m: [1, 4, 16, 64, 256]
  paper:
    shapes: [4096x4096, 11008x4096, 8192x8192]
    formats: [q4_0, int4g128, q4_k, q8_0]
    rounds: 20
    batch_rounds: 12
    tune_seconds: 300 # on a GPU, for each shape
