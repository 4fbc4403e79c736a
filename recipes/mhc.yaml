# Adds four residual streams (mHC) to SmolLM2-135M, and trains their mixing beside LoRA.
# The model starts out unchanged. The data is the quickstart's: model-written café orders.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  hyper_connections: {streams: 4}
data:
  train: data/orders.csv
  eval: data/orders-eval.csv
train:
  batch_size: 8
  lr: 1e-3
  warmup: 2
  eval_every: 10
