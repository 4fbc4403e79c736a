# Trains a small Llama with four residual streams (mHC) from random weights on plain text.
# The text here is a few model-written sentences, enough to watch the loss fall. For your own:
#   areno train mhc-scratch data.train=corpus.txt data.columns=null
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # gives only its tokenizer
  init: random
  hyper_connections: {streams: 4}
  config:
    model_type: llama
    hidden_size: 256
    intermediate_size: 768
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    tie_word_embeddings: true
data:
  train: data/orders.csv
  columns: {text: prompt}
  eval: 0.05
lora: false
train:
  epochs: 4
  lr: 2e-3
  warmup: 0.1
  weight_decay: 0.1
  eval_every: 20
