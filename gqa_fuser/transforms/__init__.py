"""Token regions: run parts of a graph on compacted tokens, on unpadded tokens only, or on the last token only."""
