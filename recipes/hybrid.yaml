# LoRA on a published Mamba-2 hybrid, Falcon-H1 0.5B: mixers, attention and MLPs, on packed rows.
# It needs neither mamba-ssm nor causal-conv1d.
model: tiiuae/Falcon-H1-0.5B-Instruct
data:
  train: data/orders.csv
  eval: data/orders-eval.csv
train:
  batch_size: 8
  lr: 5e-4
  warmup: 2
  eval_every: 10
