# Distillation: a small model learns to answer as a larger one does, on answers that it samples itself.
# The 89 questions come from one model-written template.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: distill
data:
  train: data/counting.jsonl
  eval: 0.25
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  on_policy: true # the rows' own answers are only for `areno eval`
  divergence: reverse
  max_new_tokens: 16
train:
  steps: 20
  batch_size: 8
  lr: 5e-4
