"""The update of the weights: an optimiser of `torch.optim`, under one guard."""
