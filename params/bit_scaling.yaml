# Figures 6 and 7 of the T-MAC paper. docs/running.md describes every key.

device: auto # the CPU, and each kind of GPU
# N x K, or the path of a GGUF or safetensors file. These are Llama-2-7B's and 13B's.
shapes: [4096x4096, 11008x4096, 4096x11008, 5120x5120, 13824x5120, 5120x13824]

formats: [q1_0, q2_k, tq2_0, q3_k, q4_0] # llama.cpp and our dot product, on the same blocks
paper_formats: [int1g128, int2g128, int3g128, int4g128] # our table lookup
exact_formats: [int4g128] # torch's kernels and ours, with activations not rounded

m: [1, 256]
threads: [1, all]
rounds: 12
batch_threads: [all]
batch_rounds: 6

figure:
  width: 12 # inches
  font_size: 9
  # machines: [amd-epyc-znver3-avx2-2t]
  # contenders: [ggml, dot, lut]
  # labels: {dot: Ours, amd-epyc-znver3-avx2-2t: Zen 3}

profiles:
  quick:
    shapes: [4096x4096]
    rounds: 6
  paper:
    rounds: 40
    batch_threads: [1, all]
    batch_rounds: 12
    half_m: [1, 256]
    tune_seconds: 120 # on a GPU, for each shape
