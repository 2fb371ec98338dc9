"""Operations on tensors, each written once as a composition of the graph's nodes."""
