"""`tw.load`: models from ONNX files, translated into the graph.

    files            the file -> a checked `Source`, by `parsing`, `weights` and `operations`
    importing        operations -> nodes, by the rules in `operators/`, as far as sizes are known
    segments         each such run of operations as a compiled graph, and what may follow it
    model            the callable that users get

Only the first four import the `onnx` package.
"""
