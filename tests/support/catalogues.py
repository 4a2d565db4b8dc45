"""The same two rules in each catalogue notation."""

from diagnostics import Level, Rule

RULES = [
    Rule(
        "EX001",
        "unsupported-op",
        "No lowering for {op}.",
        "An operator has no lowering.",
        "Register one, or écrivez it otherwise.",
        "Register **one**.",
        "https://example.com/EX001",
        level=Level.ERROR,
        tags=("lowering",),
    ),
    Rule("EX002", "slow-op", "{op} is slow."),
]

TOML = """\
# Our rules.
[[rules]]
id = "EX001"
name = "unsupported-op"
message = "No lowering for {op}."
level = "error"
short_description = "An operator has no lowering."
full_description = "Register one, or écrivez it otherwise."
full_description_markdown = '''
Register **one**.
'''
help_uri = "https://example.com/EX001"
tags = ["lowering"]

[[rules]]
id = "EX002"
name = "slow-op"
message = "{op} is slow."
"""

# In the style of PyTorch's file: folded quoted strings, empty values and custom properties.
YAML = """\
## Our rules.
- id: EX001
  name: unsupported-op
  short_description:
    text: An operator has no lowering.
  full_description:
    text: "Register one,
      or écrivez it otherwise.
      "
    markdown: |
      Register **one**.

  message_strings:
    default:
      text: "No lowering
      for {op}. "
  default_configuration: {level: error}
  help_uri: https://example.com/EX001
  properties:
    deprecated: false
    tags: [lowering]

- id: EX002
  name: slow-op
  message_strings:
    default:
      text: "{op} is slow."
  help_uri:
  properties:
    deprecated: false
    tags: []
"""

JSON = """\
{"rules": [
  {"id": "EX001", "name": "unsupported-op", "guid": "8a2f0c1e-0000-4000-8000-000000000000",
   "shortDescription": {"text": "An operator has no lowering."},
   "help": {"text": "Register one, or écrivez it otherwise.", "markdown": "Register **one**."},
   "messageStrings": {"default": {"text": "No lowering for {op}."}, "other": {"text": "Unused."}},
   "defaultConfiguration": {"level": "error", "rank": 50},
   "helpUri": "https://example.com/EX001", "properties": {"tags": ["lowering"]}},
  {"id": "EX002", "name": "slow-op", "messageStrings": {"only": {"text": "{op} is slow."}}}
]}
"""

TEXTS = {"toml": TOML, "yaml": YAML, "json": JSON}


def create_alias_bomb(template):
    """Return YAML with 60 anchors, each `template` with three aliases of the previous anchor."""
    lines = [f"a{n + 1}: &a{n + 1} {template.format(*[f'*a{n}'] * 3)}" for n in range(60)]
    return "\n".join(["a0: &a0 {x: y}", *lines, "rules: [*a60]"])
