"""Products too thin for a matrix instruction, such as depthwise convolutions."""
