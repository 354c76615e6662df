"""What a fused model needs around its layers for a caller who may do whatever the original served."""
