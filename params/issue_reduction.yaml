# Narrow loads against wide ones, on q5_k. docs/running.md describes every key.

device: auto
shapes: [248320x5120, 4096x4096, 8192x4096, 1024x4096, 32768x5120] # the first is a head of 874 MB

threads: [1, all]
rounds: 6

profiles:
  quick:
    shapes: [4096x4096]
    threads: [1]
  paper:
    rounds: 40
