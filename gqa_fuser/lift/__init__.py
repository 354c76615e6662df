"""Recognition: from an anchor node to an `AttentionBlock` or a refusal. Nothing here changes the model."""
