# Every format's time and error, in each library that runs it. docs/running.md describes every key.

device: auto
# Layers of any model that qk.load takes. A bare NxK is normal random values.
shapes:
  - HuggingFaceTB/SmolLM2-135M-Instruct::model.layers.15.mlp.down_proj.weight # 256 divides only this K

formats: [] # all of them
# Those of `formats` that also race with activations that are not rounded.
exact_formats: [q4_0, q4_1, int4g128, uint4g128, affine4g64, q4_k, q6_k, q8_0, mxfp4, nf4]

m: [1]
threads: [1]
rounds: 6

figure:
  width: 12 # inches
  font_size: 9

profiles:
  quick:
    shapes: [HuggingFaceTB/SmolLM2-135M-Instruct::model.layers.15.mlp.down_proj.weight]
    formats: [q2_k, q4_0, q4_k, q8_0, mxfp4, affine4g64]
    exact_formats: []
  paper:
    shapes:
      - HuggingFaceTB/SmolLM2-135M-Instruct::model.layers.15.mlp.down_proj.weight
      - HuggingFaceTB/SmolLM2-135M-Instruct::model.embed_tokens.weight # also the model's head
      - 4096x4096
    m: [1, 256]
    threads: [1, all]
    rounds: 20
    tune_seconds: 300 # on a GPU, for each shape
