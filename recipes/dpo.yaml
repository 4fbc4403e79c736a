# DPO: teach a small model to prefer a direct answer to one wrapped in pleasantries.
# The 40 pairs are model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: dpo
data:
  train: data/direct.jsonl
  eval: 0.2
dpo:
  beta: 0.1
  sft_weight: 0.2 # keeps the chosen answers likely, which DPO alone does not
train:
  epochs: 2
  batch_size: 8
  lr: 1e-4
