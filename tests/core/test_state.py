import pytest

from diagnostics import current_context
from tests.support.recorded import create_context, run_script

GARBAGE_CYCLES = {
    "generator": "cycle = [suspended()]; next(cycle[0]); cycle.append(cycle)",
    "finaliser": "cycle = [Finalised()]; cycle.append(cycle)",
}


@pytest.mark.parametrize("garbage_kind", GARBAGE_CYCLES)
def test_recording_from_the_garbage_collector_does_not_crash_python(tmp_path, garbage_kind):
    code = f"""
        import gc
        @diagnose_call(RULE)
        def suspended():
            yield
        class Finalised:
            def __del__(self):
                with record_pass("finalise"):
                    pass
        with DiagnosticContext("tool", "1.0"):
            for index in range(3000):
                gc.set_threshold(5 + index % 37)
                {GARBAGE_CYCLES[garbage_kind]}
                del cycle
                with record_pass("outer"), record_pass("inner"):
                    pass
    """
    process = run_script(tmp_path, code, PYTHONMALLOC="debug")
    assert (process.returncode, process.stderr) == (0, "")


def test_pass_that_never_closed_does_not_keep_its_context_current():
    with create_context() as context:
        context.record_pass("unfinished").__enter__()
    assert current_context() is None
