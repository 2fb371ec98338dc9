"""The tile IR, in which every kernel is written: its statements, its passes and its lowering."""
