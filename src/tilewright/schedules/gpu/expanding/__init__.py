"""A pointwise convolution and the depthwise one after it, whose input stays in registers."""
