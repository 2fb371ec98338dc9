"""Operations as views, and the descriptors that name them."""
