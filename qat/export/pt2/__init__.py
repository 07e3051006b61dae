"""The format of `torch.export`, and running it on int8 kernels."""
