site_name: tilewright
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false # it would be fetched from elsewhere
  navigation_depth: 3

nav:
  - Start: index.md
  - Using:
      - PyTorch: pytorch.md
      - JAX: jax.md
      - ONNX: onnx.md
      - Operations, types and layouts: operations.md
      - Attention: attention.md
      - Quantisation and text generation: quantization.md
      - Caching and tuning: caching.md
      - Commands: commands.md
      - CPUs: cpu.md
      - Intel Xe: xe.md
      - Guarantees: guarantees.md
      - Limits: limits.md
  - Speed: speed.md
  - Speed on CPUs: speed-cpu.md
  - Kernels:
      - Writing a kernel: kernels.md
      - Gathers and scatters: indices.md
      - Reading a plan: explain.md
      - Kernels and models without Python: export.md
  - Inside:
      - How it works: architecture.md
      - Graphs: graphs.md
      - The host program: host.md
      - Adding to it: extending.md
  - Reference: reference.md

validation:
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
extra_css: [site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options: { warn_missing_types: false }
