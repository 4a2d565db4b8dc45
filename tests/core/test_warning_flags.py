import attrs
import pytest

from diagnostics import (
    DiagnosticContext,
    DiagnosticOptions,
    Level,
    Rule,
    RuleCollection,
    diagnose_call,
)


class Rules(RuleCollection):
    unused = Rule("W001", "unused-name", "Unused.", tags=["style"])
    no_return = Rule("W002", "no-return", "No return.", tags=["style"])
    narrowing = Rule("E001", "narrowing", "Narrowing.", level=Level.ERROR)
    pedantic = Rule("P001", "pedantic", "Pedantic.", level=Level.NONE)


def get_level_letters(flags):
    """Return the initial of each rule's level under `flags`, or a dash if it is disabled."""
    options = DiagnosticOptions.from_flags(flags.split(), Rules())
    with DiagnosticContext("cc", "1", options) as context:
        reported = [context.report(rule) for rule in Rules()]
    return "".join(
        diagnostic.level.name[0] if diagnostic in context.diagnostics else "-"
        for diagnostic in reported
    )


@pytest.mark.parametrize(
    ("flags", "levels"),
    [
        ("", "WWEN"),
        ("error", "EEEN"),
        ("error no-error", "WWEN"),
        ("error=unused-name", "EWEN"),
        ("error=style no-error=W002", "EWEN"),
        ("error no-error=unused-name", "WEEN"),
        ("no-error=unused-name error", "EEEN"),
        ("error no-error=style error=W001", "EWEN"),
        ("no-error=narrowing", "WWEN"),
        ("no-narrowing", "WWEN"),
        ("no-*", "--E-"),
        ("no-error=*", "WWEN"),
        ("all", "WWEW"),
        ("no-* all error", "EEEE"),
        ("no-style", "--EN"),
        ("no-W*", "--EN"),
        ("no-style unused-name", "W-EN"),
        ("no-style error=W001", "E-EN"),
        ("no-style no-error=style error", "--EN"),
        ("no-return", "WWEN"),
        ("no-no-return", "W-EN"),
        ("pedantic", "WWEW"),
        ("pedantic error", "EEEE"),
    ],
)
def test_flags_behave_as_in_gcc_and_the_last_takes_precedence(flags, levels):
    assert get_level_letters(flags) == levels


@pytest.mark.parametrize(
    ("flag", "suggestion"),
    [
        ("unsued-name", "'unused-name'"),
        ("no-error=stlye", "'no-error=style'"),
        ("w001", "'W001'"),
        ("eror", "'error'"),
        ("error=", "'error='"),
        ("X*", r"'X\*'"),
    ],
)
def test_unknown_name_is_rejected_with_a_suggestion(flag, suggestion):
    with pytest.raises(ValueError, match=suggestion):
        DiagnosticOptions.from_flags([flag], Rules())


def test_single_string_is_rejected_as_flags():
    with pytest.raises(TypeError, match="error"):
        DiagnosticOptions.from_flags("error", Rules())


def test_flags_do_not_affect_a_warning_rule_reported_as_an_error():
    with DiagnosticContext("cc", "1", DiagnosticOptions.from_flags(["no-*"], Rules())) as context:
        diagnostic = context.report(Rules.unused, level=Level.ERROR)
        diagnostic.info("a line")
    assert (context.error_count, diagnostic.additional_messages) == (1, ["a line"])


@pytest.mark.parametrize("includes_both_rules", [False, True])
@pytest.mark.parametrize(
    ("flags", "levels"),
    [("no-sql-unused", "-W"), ("error=sql-unused", "EW"), ("error no-error=sql-unused", "WE")],
)
def test_flag_does_not_affect_another_rule_with_the_same_id(includes_both_rules, flags, levels):
    rules = [Rule("E001", "sql-unused", "A."), Rule("E001", "jit-object-mode", "B.")]
    options = DiagnosticOptions.from_flags(flags.split(), rules[: 1 + includes_both_rules])
    with DiagnosticContext("host", "1", options) as context:
        reported = [context.report(rule) for rule in rules]
    assert (
        "".join(
            diagnostic.level.name[0] if diagnostic in context.diagnostics else "-"
            for diagnostic in reported
        )
        == levels
    )


def test_exception_in_a_call_with_a_disabled_rule_is_an_error_under_copied_options():
    @diagnose_call(Rules.unused)
    def lower(is_supported):
        assert is_supported

    options = attrs.evolve(DiagnosticOptions.from_flags(["no-*"], Rules()), source_root=".")
    with DiagnosticContext("cc", "1", options) as context:
        lower(True)
        assert context.diagnostics == []
        with pytest.raises(AssertionError):
            lower(False)
    assert context.error_count == 1
