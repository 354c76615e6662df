"""What every pass works with: the `Decoder`, its lifted layers, the `Settings`, and the `Pass` protocol."""
