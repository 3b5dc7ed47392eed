# A model's speed, size and error in each format, and a plan. docs/models.md describes every key.

device: auto
models: # a Hub id, a folder, a GGUF file, or only a config.json
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - openai-community/gpt2
formats: [affine3g64, mxfp4, iq4_xs, iq4_nl, q4_0, affine5g64, affine6g64, q8_0]
budget: q4_0 # as many bytes as in this format; or like 80 MB, 4.5 bits or 60 tokens/s
text: python # a file like your own use of the model, or Python's language reference
text_tokens: 1024

profiles:
  quick:
    models: [openai-community/gpt2]
    formats: [q4_0, q8_0]
    text: ""
  paper:
    formats: [q2_k, q3_k, affine3g64, iq4_xs, iq4_nl, q4_0, q4_k, int4g32, affine4g64, nf4, mxfp4,
      nvfp4, q5_k, affine5g64, affine6g64, q6_k, q8_0]
    text_tokens: 4096
    rounds: 12
