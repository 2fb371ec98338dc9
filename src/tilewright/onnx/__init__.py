"""`tw.load`: models from ONNX files, translated into the graph.

    files, weights   the file -> a checked `Source` of plain operations
    importing        operations -> nodes, by the rules in `operators/`, as far as sizes are known
    segments         each such run of operations as a compiled graph, and what may follow it
    model            the callable that users get

Only `files` and `weights` import the `onnx` package.
"""
