# The CPU kernels' targets, met or missed: `make targets`. docs/running.md describes every key.

on_request: true # `make figures` leaves it out
shapes:
  - 64x256 # the cost of a call, of compiling and of importing
  - 768x768 # GPT-2's attention
  - 4864x896 # Qwen2.5-0.5B
  - 2112x2816 # gemma-4-26B
  - 3200x8640 # BitNet 3B
  - 50257x768 # GPT-2's head
  - 16x704x2816 top 8 # an eighth of gemma-4-26B's experts
  - 16x2688x1856 top 6 # and of Nemotron-3-Nano's

# Every type of ggml, and each other way of decoding.
formats: [q1_0, q2_0, tq1_0, tq2_0, q2_k, q3_k, q4_0, q4_1, q4_k, iq4_nl, iq4_xs, q5_0, q5_1, q5_k,
  q6_k, q8_0, mxfp4, nvfp4, mxfp8, nf4, int2g128, int3g64, uint4g128, affine4g64, int8g128]
batch_formats: [q4_0, q4_k, q6_k, q8_0, mxfp4]
m: [1, 4, 5, 8, 15, 16, 32, 64, 128, 256, 512]

profiles:
  quick:
    shapes: [64x256, 2112x2816, 16x704x2816 top 8]
    formats: [q1_0, tq2_0, q3_k, q4_0]
    batch_formats: [q4_0]
    m: [1, 4, 16, 256]
  paper:
    formats: [] # all of them
    rounds: 20
    batch_rounds: 12
