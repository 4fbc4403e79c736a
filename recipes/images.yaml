# Teaches SmolVLM-256M to name a drawn shape and its colour in two words, in minutes on a CPU.
# It needs the `vision` extra. scripts/draw_shapes.py drew the pictures.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # By default the processor enlarges any image to 17 tiles of 64 tokens. These pictures need one small tile.
  processor: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}
data:
  train: data/shapes.csv
  eval: data/shapes-eval.csv
train:
  epochs: 2
  batch_size: 4
  lr: 1e-3
  warmup: 2
  eval_answers: 24
