"""The CPU target: one subgroup is one vector, and LLVM turns the IR into machine code."""
