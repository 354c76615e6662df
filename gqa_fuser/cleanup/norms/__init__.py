"""Fuse each RMS norm and each activation function into one operator."""
