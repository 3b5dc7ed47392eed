# Where a token's time goes, beside llama.cpp. docs/models.md describes every key.

models: # a Hub id, a folder or a GGUF file
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - openai-community/gpt2
formats: [q4_0] # for a dense checkpoint; a quantized one runs as it is

profiles:
  quick:
    models: [openai-community/gpt2]
    tokens: 8
  paper:
    formats: [q4_0, q8_0]
    prompt: 512
    tokens: 64
    rounds: 12
