# LoRA on Gemma 4 E4B, as it is published. Its 5.6 GB of per-layer embeddings stay on the host unless the card is large.
# Give it your own rows with data.train=FILE. For a card under 16 GB, add model.quantize=nf4.
model: google/gemma-4-E4B-it
data:
  train: data/orders.csv
  eval: data/orders-eval.csv
train:
  batch_size: 8
  eval_every: 10
