# GRPO: teach a small model, by rewards alone, to name the larger of two numbers and stop.
# The 160 questions are drawn from one model-written template.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: grpo
data:
  train: data/larger.jsonl
  eval: 0.05
grpo:
  group_size: 8
  max_new_tokens: 14
  rewards:
    - final_number # the last number written is the row's `answer`
    - {name: regex, pattern: '\d\.$', weight: 0.5} # and it ends the sentence
train:
  steps: 16
  batch_size: 3
  lr: 5e-4
  schedule: constant
