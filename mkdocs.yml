site_name: diagnostics
site_description: Record what each compiler pass did, in a SARIF log that is always valid.
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Guide:
      - index.md
      - unmodified-programs.md
      - wrong-outputs.md
      - real-models.md
      - instrumenting-a-compiler.md
      - adding-detail.md
      - showing-logs.md
      - ci-and-tests.md
      - crashes-and-processes.md
      - counters-and-observers.md
      - migrating-from-pytorch.md
      - architecture.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/recording.md
      - reference/rules.md
      - reference/checks.md
      - reference/integrations.md
      - reference/processes.md
      - reference/views.md
      - reference/validate-merge-diff.md
      - reference/testing.md
      - reference/observers.md
      - reference/builtin-rules.md
      - reference/sarif-format.md
      - reference/limits.md
      - reference/performance.md
