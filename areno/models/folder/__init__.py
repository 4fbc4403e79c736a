"""A model's folder as it is published: read a tensor at a time, and written again with only what training changed.

source      where its files are, on disk or on the hub
tensors     its safetensors files (quantized: the formats that they may be in)
weights     those tensors under the names and in the shapes that the model has
rewrite     the same tensors written again, some with new values
companions  the files beside them: config, generation settings, tokenizer and the rest
"""
