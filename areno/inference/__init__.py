"""Decoding. Rollouts, `areno eval`, `areno chat` and the report's samples all go through `generation.Sampler`."""
