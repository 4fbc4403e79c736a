# GRPO with an environment: a small model learns to look a price up with a tool, and then to tell it.
# The 40 questions come from one model-written template, and each follows the same worked example.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: grpo
data:
  train: data/prices.jsonl
  eval: 0.15
grpo:
  environment: data/shop.py:Shop # its `get_reward` gives 1 for looking up the right item
  rewards: data/shop.py:tells_the_price
  max_turns: 2
  max_new_tokens: 56
  temperature: 0.7
  group_size: 6
train:
  steps: 6
  batch_size: 2
  lr: 3e-4
  schedule: constant
