# Our Triton kernels against the other GPU libraries. docs/running.md describes every key.

device: gpus # each kind of GPU, and nothing on a machine without one
shapes: [8192x8192, 5120x13824, 13824x5120, 4096x4096, 11008x4096, 4096x11008, 5120x5120]

formats: [int4g128, int2g128]
dtypes: [bfloat16, float16]
m: [1, 16, 2048]
rounds: 6
batch_rounds: 6

profiles:
  quick:
    shapes: [8192x8192]
    dtypes: [bfloat16]
  prompts: # the shapes of the targets, at every size of batch
    shapes: [8192x8192, 4096x4096]
    formats: [int4g128, int3g128, int2g128, q4_0]
    dtypes: [bfloat16]
    m: &every_size [1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192]
  unseen: # layers of Llama 3 8B, Qwen2.5 7B and gpt-oss, to which no tiling was fitted
    shapes: [6144x4096, 14336x4096, 3584x18944, 2880x4096]
    formats: [int4g128, q2_k, iq4_xs]
    dtypes: [bfloat16]
    m: *every_size
  paper:
    formats: [int4g128, int2g128, uint4g128, int8g128, q4_0, q4_k, nf4]
    m: [1, 4, 8, 16, 64, 256, 2048, 8192]
    rounds: 20
    batch_rounds: 20
    tune_seconds: 300 # for each shape
    timeout: 3600 # GemLite then tunes too, for up to half an hour a case
