site_name: trainbus
strict: true
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - installing.md
  - tutorial.md
  - examples.md
  - Guides:
      - guides/plain-loop.md
      - guides/huggingface.md
      - lightning.md
      - guides/faster.md
      - guides/resuming.md
      - guides/cluster.md
      - guides/experiments.md
      - guides/debugging.md
      - recipes.md
  - The trainer:
      - training.md
      - accelerators.md
      - reference.md
  - Plugins:
      - plugins/optim.md
      - plugins/accumulate.md
      - plugins/metrics.md
      - plugins/report.md
      - plugins/checkpoint.md
      - plugins/config.md
      - plugins/batching.md
      - plugins/sharding.md
  - Extending:
      - writing-plugins.md
      - techniques.md
      - hooks.md
      - architecture.md
  - About:
      - guarantees.md
      - compatibility.md
      - benchmarks.md
