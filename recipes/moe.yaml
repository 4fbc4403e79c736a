# LoRA on a mixture-of-experts model, experts included. Its weights alone take 57 GiB, so it needs an 80 GB card.
# With model.quantize=nf4 they take 16 GiB.
# Give it your own rows with data.train=FILE.
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
  config: {output_router_logits: true} # adds the router's balancing loss
data:
  train: data/orders.csv
lora:
  rank: 8 # each of the 128 experts in each layer gets adapters of its own
  alpha: 16
  experts: true
train:
  lr: 1e-4
