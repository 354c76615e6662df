"""What a graph computes: input roles, symbolic shapes, and evaluation of subgraphs."""
