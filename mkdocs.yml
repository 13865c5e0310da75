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
  - The trainer:
      - training.md
      - accelerators.md
      - reference.md
  - Plugins:
      - plugins/optim.md
      - plugins/accumulate.md
      - plugins/precision.md
      - plugins/lrfind.md
      - plugins/metrics.md
      - plugins/report.md
      - plugins/trackers.md
      - plugins/checkpoint.md
      - plugins/resume.md
      - plugins/config.md
      - plugins/optuna.md
      - plugins/speed.md
      - plugins/batching.md
      - plugins/distributed.md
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
