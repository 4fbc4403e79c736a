# LoRA on Qwen3.5 0.8B, as it is published: the vision tower stays frozen, and comes along in every export.
# Give it your own rows with data.train=FILE. With model=Qwen/Qwen3.5-4B, rows of 2,048 tokens fit a 12 GB card.
model: Qwen/Qwen3.5-0.8B
data:
  train: data/orders.csv
  eval: data/orders-eval.csv
train:
  batch_size: 8
  eval_every: 10
