# A fused kernel against dequantizing first. docs/running.md describes every key.

device: auto
# Qwen3-0.6B's q_proj, kv_proj, o_proj, mlp_up and mlp_down.
shapes: [2048x1024, 1024x1024, 1024x2048, 3072x1024, 1024x3072]

caches: [cold, hot]
threads: [1, all]
rounds: 6

profiles:
  quick:
    shapes: [2048x1024]
    threads: [1]
    contenders: [unfused, fused]
  paper:
    rounds: 100 # over the original's 2,000 calls
