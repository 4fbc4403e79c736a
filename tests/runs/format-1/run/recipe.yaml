model:
  name: /HERE/model
  revision: null
  dtype: float32
  init: pretrained
  quantize: none
  trust_remote_code: false
  adapter: null
  tokenizer: null
  added_tokens: []
  config: {}
  hyper_connections: null
method: sft
data:
  train:
  - path: /HERE/train.jsonl
    hub: null
    subset: null
    split: train
    weight: 1.0
    columns: null
    encoding: null
  eval:
  - path: /HERE/eval.jsonl
    hub: null
    subset: null
    split: train
    weight: 1.0
    columns: null
    encoding: null
  columns: null
  max_length: 2048
  overlong: auto
  train_on: assistant
  packing: true
  chat_template: null
  template_options: {}
lora:
  rank: 2
  alpha: 8.0
  dropout: 0.0
  targets:
  - q_proj
  - down_proj
  dora: false
  rslora: false
  experts: false
train:
  epochs: 1.0
  steps: 3
  batch_size: 4
  micro_batch_tokens: auto
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.0
  schedule: cosine
  warmup: 0
  max_grad_norm: 1.0
  shuffle: true
  seed: 0
  save_every: 2
  keep: 2
  eval_every: 100
  samples: 0
  checkpointing: auto
  parallel: ddp
  trackers: []
dpo:
  beta: 0.1
  loss: sigmoid
  label_smoothing: 0.0
  sft_weight: 0.0
grpo:
  rewards: []
  group_size: 8
  max_new_tokens: 256
  temperature: 1.0
  clip: 0.2
  kl: 0.0
  iterations: 1
  truncated: keep
engine:
  patch: true
  cuda_graphs: auto
output: /HERE/run
