# What `make campaign` does, in this order. docs/gpu.md describes the keys.

# The kernels that no GPU has run.
new_kernels:
  share: 0.25
  tests: [test_int8_token, test_experimental]
  rehearsal: {matching: its_twin}
sanitizer:
  share: 0.15
  tests: [test_experimental]
  matching: sanitizer
  sanitize: true
conformance:
  share: 0.2
  tests: [test_matmul, test_gather, test_triton, test_exhibits]
  matching: triton
  rehearsal: {matching: triton and global_scale}
prompts:
  share: 0.35
  studies: [gpu_race]
  profile: prompts
  set: {without: &slow [gemlite, gemlite-max, torch-int8, torch-fp8]}
experimental: # apart, since one that faults would take the others' timings with it
  share: 0.35
  studies: [gpu_race]
  profile: prompts
  set: {experimental: true, formats: [int4g128, int2g128, q2_k, iq4_xs], without: *slow}
unseen_shapes:
  share: 0.35
  studies: [gpu_race]
  profile: unseen
  set: {without: *slow}

# Everything else that no GPU has run.
fusion:
  share: 0.15
  studies: [fusion]
  main: true
  jobs: 2 # its cold copies of small weights fill the GPU's memory
tools:
  share: 0.15
  tests: [test_tools_on_a_gpu, test_gpu_peers]
peer_conformance:
  share: 0.4
  command: [check-peers, --device, cuda]

# The CPU of the GPU's machine.
cpu_conformance:
  share: 0.2
  tests: [test_matmul, test_gather, test_cpu]
  matching: not triton
  on_cpu: true
cpu_race:
  share: 0.25
  studies: [cpu_race]
  profile: quick
  main: true
  on_cpu: true
  jobs: 1

# What has run before, to keep the stored results current.
race:
  share: 0.3
  studies: [gpu_race]
  main: true
  set: {without: *slow}
  rehearsal: {set: &tiny {shapes: 256x128, rounds: 1, m: 1, cache: hot, formats: int4g128}}
tuning:
  share: 0.4
  studies: [gpu_race]
  set: {shapes: 8192x8192, dtypes: bfloat16, tune_seconds: 120, without: gemlite-max}
  jobs: 1
  rehearsal: {set: {<<: *tiny, dtypes: bfloat16, tune_seconds: 1}}
gemlite:
  share: 0.5
  studies: [gpu_race]
  set:
    shapes: 8192x8192
    formats: int4g128
    dtypes: bfloat16
    m: 1 # with more tokens, it tunes for longer than a campaign lasts
    tune_seconds: 20
    timeout: 600
    contenders: [triton, gemlite-max]
  jobs: 1
experiments:
  share: 0.4
  studies: [moe_models, moe_map, batch_sweep, gemv_ladder, issue_reduction]
  main: true
  set: {without: *slow}
bit_scaling:
  share: 0.2
  studies: [bit_scaling]
  main: true
  set: {without: *slow}
format_survey:
  share: 0.15
  studies: [format_survey]
  main: true
  set:
    shapes: 8192x8192
    without: *slow
    formats: [q1_0, q2_k, q3_k, q4_0, q4_k, q5_k, q6_k, q8_0, iq4_xs, nf4, mxfp4, nvfp4, mxfp8,
      affine4g64, uint4g128]
  jobs: 1
