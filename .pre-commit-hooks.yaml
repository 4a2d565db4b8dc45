- id: validate-sarif
  name: validate SARIF logs
  description: Check each changed log against the SARIF 2.1.0 schema and specification.
  language: python
  entry: diagnostics validate
  files: (?i)\.sarif(\.json)?(\.gz)?$

- id: check-rules
  name: check the rule catalogue
  description: Check the catalogue that args names, whenever a TOML, YAML or JSON file changes.
  language: python
  entry: diagnostics rules
  args: [rules.toml]
  pass_filenames: false
  files: (?i)\.(toml|ya?ml|json)$
