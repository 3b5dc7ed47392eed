# Four models' expert layers. docs/running.md describes every key.

device: auto
shapes: # experts x their width x the hidden size, and the experts of a token
  - 128x704x2816 top 8 # gemma-4-26B
  - 128x1856x2688 top 6 # Nemotron-3-Nano
  - 128x768x2048 top 8 # Qwen3-30B-A3B
  - 32x2880x2880 top 4 # gpt-oss-20b
cpu_fraction: 0.125 # of the experts and of the prompt, on a CPU

formats: [q4_0, mxfp4, nvfp4, mxfp8]
m: [1, 2048]
rounds: 6
batch_rounds: 6

profiles:
  quick:
    shapes: [128x768x2048 top 8]
    formats: [q4_0]
    contenders: [dot, triton, ggml, ggml-repack, ggml-cuda]
  paper:
    cpu_fraction: 1
    rounds: 20
    tune_seconds: 120 # on a GPU, for each projection
