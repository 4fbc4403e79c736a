# GRPO: teach a small model, by rewards alone, to name the next number and stop.
# The 89 questions come from one model-written template.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: grpo
data:
  train: data/counting.jsonl
  eval: 0.1
grpo:
  group_size: 8
  max_new_tokens: 16
  rewards:
    - final_number # the last number written is the row's `answer`
    - {name: regex, pattern: '\d\.$', weight: 0.25} # and the answer ends there
train:
  steps: 12
  batch_size: 3
  lr: 3e-4
  schedule: constant
