# Teaches SmolLM2-135M to turn a café order into JSON, in about three minutes on two CPU cores.
# The orders are model-written phrases, combined at random. No held-out order is among the training ones.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/orders.csv
  eval: data/orders-eval.csv
train:
  batch_size: 8
  lr: 1e-3
  warmup: 2
  eval_every: 10
