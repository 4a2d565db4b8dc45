- id: EX001
  name: unsupported-op
  short_description: {text: An operator has no lowering.}
  full_description: {text: Register one.}
  message_strings:
    default: {text: "No lowering for {op}."}
  default_configuration: {level: error}
  help_uri: https://example.com/EX001
  properties:
    tags: [lowering]
