# Trains a small Mamba-2 hybrid from random weights on plain text: three mixers and one attention layer.
# The text here is a few model-written sentences, enough to watch the loss fall. For your own, as rows of {"text": ...}:
#   areno train hybrid-scratch data.train=corpus.jsonl data.columns=null
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # gives only its tokenizer
  init: random
  config:
    model_type: bamba
    vocab_size: 49152
    hidden_size: 256
    intermediate_size: 768
    num_hidden_layers: 4
    attn_layer_indices: [2]
    num_attention_heads: 4
    num_key_value_heads: 2
    mamba_n_heads: 8
    mamba_d_head: 64
    mamba_d_state: 64
    mamba_chunk_size: 64 # for transformers' own forward pass, which generation uses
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
