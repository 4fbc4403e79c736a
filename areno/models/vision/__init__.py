"""From a row's images to the inputs of the language model.

tower    an image's features: decoded ahead, and computed once unless the tower trains
cache    where they are kept meanwhile
inputs   features, positions and masks for a micro-batch or a batch of prompts
"""
