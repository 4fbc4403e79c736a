"""The kernels of a decoding step. Each reads a row's `Place` on the device, and does no work for an idle row."""
