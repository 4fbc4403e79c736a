# QLoRA: an 8B model in 4 bits, for a card too small to hold it in bf16. Needs the bitsandbytes extra.
# Give it your own rows with data.train=FILE.
model:
  name: Qwen/Qwen3-8B
  quantize: nf4
data:
  train: data/orders.csv
  eval: data/orders-eval.csv
train:
  batch_size: 8
