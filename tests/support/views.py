"""Builders of small logs in the format of docs/reference/sarif-format.md, and a `show` runner."""

import json
from pathlib import Path

from diagnostics.cli.main import main

FORMATS = ("text", "json", "markdown", "github", "html", "trace")
BEFORE = "a.sarif.snapshots/00000000000000aa.ir"
AFTER = "a.sarif.snapshots/00000000000000bb.ir"
MS = 1_000_000

# Disable Chromium's background network requests.
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]

RULES = [
    {
        "id": "EX001",
        "name": "unsupported-op",
        "shortDescription": {"text": "An operator has no lowering."},
        "help": {"text": "Register a lowering.", "markdown": "Register a **lowering**."},
        "helpUri": "https://example.com/EX001",
    },
    {"id": "EX002", "name": "slow-op"},
    {"id": "DIAG001", "name": "pass"},
]


def create_location(uri="model.py", *, inside=None, context=None, **region):
    physical = {"artifactLocation": {"uri": uri}, "region": region}
    if context is not None:
        physical["contextRegion"] = {"startLine": region["startLine"], "snippet": {"text": context}}
    logical = [{"fullyQualifiedName": inside, "kind": "pass"}] if inside else []
    return {"physicalLocation": physical, "logicalLocations": logical}


def find_region(source, substring):
    """Return the region of the first `substring` in `source`, in UTF-16 columns."""
    region, start = {}, source.index(substring)
    for edge, offset in (("start", start), ("end", start + len(substring))):
        *above, line = source[:offset].split("\n")
        region[f"{edge}Line"] = len(above) + 1
        region[f"{edge}Column"] = len(line.encode("utf-16-le")) // 2 + 1
    return region


def create_span(source, substring, label="", uri="a.toy"):
    """Return a location of `substring` whose `source` is embedded in the log."""
    physical = {
        "artifactLocation": {"uri": uri},
        "region": find_region(source, substring),
        "contextRegion": {"startLine": 1, "snippet": {"text": source}},
    }
    return {"physicalLocation": physical, "message": {"text": label}}


def create_fix(source, substring, text, uri="a.toy"):
    edit = {"deletedRegion": find_region(source, substring), "insertedContent": {"text": text}}
    change = {"artifactLocation": {"uri": uri}, "replacements": [edit]}
    return {"description": {"text": "Edit it."}, "artifactChanges": [change]}


def create_result(text, level="error", rule="EX001", *, details=None, at=None, **properties):
    message = {"text": text}
    if details is not None:
        message["markdown"] = f"{text}\n\n{details}"
    locations = [at] if at else []
    return {
        "ruleId": rule,
        "level": level,
        "message": message,
        "locations": locations,
        **properties,
    }


def create_pass(name, start_ms=0, duration_ms=1, status="ok", **properties):
    times = {"startNs": round(start_ms * MS), "durationNs": round(duration_ms * MS)}
    return {"name": name, **times, "status": status, **properties}


def create_run(results=(), passes=(), *, ok=True, start="2026-01-01T00:00:00Z", **timeline):
    bag = {"format": 1, "passes": list(passes), "counters": {}, **timeline}
    return {
        "tool": {"driver": {"name": "exporter", "version": "1.0", "rules": RULES}},
        "invocations": [{"executionSuccessful": ok, "startTimeUtc": start}],
        "columnKind": "utf16CodeUnits",
        "results": list(results),
        "properties": {"diagnostics": bag},
    }


def create_log(*runs):
    return {"version": "2.1.0", "runs": list(runs)}


def create_failed_export_log():
    """Return a log with a pass that changes the IR, one that warns and one that fails."""
    line = "        return mylib.fancy(x)"
    diff = "## IR\n\n```diff\n@@ -1,2 +1,2 @@\n x = Input()\n-y = Add(1, 2)\n+y = Const(3)\n```"
    frame = {
        "location": create_location("exporter.py", startLine=80, snippet={"text": "lower(node)"})
    }
    results = [
        create_result(
            "Pass 'fold' ran.",
            "none",
            "DIAG001",
            details=diff,
            at=create_location(inside="export/fold"),
        ),
        create_result(
            "Gather is slow.", "warning", "EX002", at=create_location(inside="export/tune")
        ),
        create_result(
            "No lowering for mylib.fancy.",
            details="## Closest matches\n\nmylib.plain\n\n*In pass export/lower.*",
            at=create_location(
                inside="export/lower", context=line, startLine=12, startColumn=16, endColumn=30
            ),
            stacks=[{"message": {"text": "Python call stack."}, "frames": [frame]}],
        ),
    ]
    snapshots = {"irBefore": BEFORE, "irAfter": AFTER}
    passes = [
        create_pass("export", 0, 100, "failed"),
        create_pass(
            "fold", 1, 30, parent=0, changed=True, result=0, counters={"folded": 7}, **snapshots
        ),
        create_pass("tune", 32, 20, parent=0, changed=False),
        create_pass("lower", 55, 44, "failed", parent=0),
    ]
    instants = [
        {"result": 1, "parent": 2, "startNs": 40 * MS},
        {"result": 2, "parent": 3, "startNs": 90 * MS},
    ]
    return create_log(
        create_run(results, passes, ok=False, instants=instants, counters={"folded": 1207})
    )


def create_log_filled_with(text):
    """Return a log with `text` in every string field that a view displays."""
    message = {"text": text, "markdown": text}
    text_location = create_location(
        text, inside=text, context=text, startLine=1, startColumn=2, endColumn=9
    )
    text_location["message"] = message
    edit = {"deletedRegion": {"startLine": 1}, "insertedContent": {"text": text}}
    change = {"artifactLocation": {"uri": text}, "replacements": [edit]}
    text_result = create_result(
        text,
        rule=text,
        details=f"{text}\n\n## {text}\n\n~~~~\n{text}\n~~~~\n\n~~~~diff\n-{text}\n+{text}!\n~~~~",
        at=text_location,
        relatedLocations=[text_location],
        stacks=[{"message": message, "frames": [{"location": text_location}]}],
        fixes=[{"description": message, "artifactChanges": [change]}],
        properties={text: text},
    )
    passes = [
        create_pass(text, counters={text: 1}, result=0),
        create_pass(text, parent=0, irAfter=AFTER),
    ]
    text_run = create_run(
        [text_result], passes, counters={text: 1}, lanes=[{"processId": 1, "thread": text}]
    )
    rule = {
        "id": text,
        "name": f"{text}.",
        "shortDescription": message,
        "help": message,
        "helpUri": text,
    }
    text_run["tool"] = {"driver": {"name": text, "version": text, "rules": [rule]}}
    notifications = [{"level": level, "message": message} for level in ("error", "warning")]
    text_run["invocations"][0] |= {"machine": text, "toolExecutionNotifications": notifications}
    return create_log(text_run)


def save_log(content, name="a.sarif"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return str(path)


def save_snapshots(directory=".", after="x = Input()\ny = Const(3)\n"):
    Path(directory, BEFORE).parent.mkdir(parents=True, exist_ok=True)
    Path(directory, BEFORE).write_text("x = Input()\ny = Add(1, 2)\n")
    Path(directory, AFTER).write_text(after, encoding="utf-8")


def run_show(capsys, content, *options):
    """Save the log `content` in the working directory, and return what `show` prints for it."""
    assert main(["show", save_log(content), *options]) == 0
    return capsys.readouterr().out
