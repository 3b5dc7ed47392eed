# Which gather kernel wins, over K and tokens. docs/running.md describes every key.

device: auto
shapes: [128x1024x256 top 8, 128x1024x512 top 8, 128x1024x704 top 8, 128x1024x2048 top 8]
cpu_fraction: 0.25 # of the experts, on a CPU

formats: [mxfp4, nvfp4, mxfp8]
routings: [even, skewed]
m: [1, 4, 16, 32, 64]
rounds: 6
batch_rounds: 6

profiles:
  quick:
    shapes: [128x1024x704 top 8]
    formats: [mxfp4]
    routings: [even]
    m: [1, 16]
  paper:
    shapes:
      - 128x1024x256 top 8
      - 128x1024x512 top 8
      - 128x1024x704 top 8
      - 128x1024x1024 top 8
      - 128x1024x2048 top 8
      - 128x1024x2816 top 8
    cpu_fraction: 1
    formats: [mxfp4, nvfp4, mxfp8, q4_0]
    m: [1, 2, 4, 8, 16, 32, 64, 128, 512]
    rounds: 20
    batch_rounds: 20
