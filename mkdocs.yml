site_name: xbackend
theme: readthedocs
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Guide: index.md
  - Distributed jobs: distributed.md
  - Clusters: clusters.md
  - Data: data.md
  - Training and metrics: training.md
  - Translating a model: translation.md
  - What translates: translation-coverage.md
  - Weights: weights.md
  - Porting a model: porting.md
  - Checkpoints: checkpoints.md
  - Running a job: running.md
  - Coming from other tools: migrating.md
  - Differences: differences.md
  - Support: support.md
  - Benchmarks: benchmarks.md
  - API: api.md
  - Command line: cli.md
  - The checkpoint format: checkpoint-format.md
  - Writing a backend: backends.md
  - Hooks: hooks.md
  - Architecture: architecture.md
plugins:
  - search
