import importlib
import subprocess
import sys
import threading
import traceback
import warnings

import pytest

from diagnostics import instrumentation
from diagnostics.instrumentation.calls import CallPlan, register_planner
from diagnostics.instrumentation.patching import Instrumentor
from tests.support.recorded import Run, assert_mentions, create_context

LIBRARY_SOURCE = """\
import warnings
__version__ = "9.9"
def work(action=lambda: 7):
    return action()
def emit_warning():
    warnings.warn("deprecated", stacklevel=2)
"""


@pytest.fixture
def instrumentor(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text(LIBRARY_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    instrumentor = Instrumentor("some_library")
    register_planner(instrumentor, "some_library:work", "some_library:emit_warning")(
        lambda call: CallPlan("work")
    )
    yield instrumentor
    sys.modules.pop("some_library", None)


@pytest.fixture
def library(instrumentor):
    return importlib.import_module("some_library")


def test_every_exported_name_is_defined():
    assert set(instrumentation.__all__) <= vars(instrumentation).keys()


def test_importing_an_integration_patches_nothing_and_imports_no_library():
    code = """if 1:
        import logging, sys, warnings
        def get_state():
            return dict(vars(logging.Logger)), warnings._showwarnmsg, list(sys.meta_path)
        before = get_state()
        from diagnostics.integrations.torch import record_torch
        assert get_state() == before
        with record_torch():
            assert get_state() != before
        assert get_state() == before
        assert not {"torch", "onnx", "onnx_ir"} & set(sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_library_imported_inside_the_block_is_patched_and_keeps_its_loader(instrumentor):
    finders = list(sys.meta_path)
    with create_context() as context, instrumentor.instrument(False):
        library = importlib.import_module("some_library")
        assert library.work() == 7
    assert Run(context).statuses == {"work": "ok"}
    assert type(library.__loader__).__name__ == "SourceFileLoader"
    assert library.__spec__.loader is library.__loader__
    assert sys.meta_path == finders
    assert not hasattr(library.work, "__wrapped__")


def test_nested_blocks_record_once_and_the_last_exit_restores_the_function(instrumentor, library):
    original = library.work
    with create_context() as context, instrumentor.instrument(False):
        with instrumentor.instrument(False):
            library.work()
        library.work()
    assert len(Run(context).passes) == 2
    assert library.work is original


def test_concurrent_blocks_record_only_into_their_thread_context(instrumentor, library):
    original, counts = library.work, []

    def record_calls():
        with create_context() as context:
            for _ in range(50):
                with instrumentor.instrument(False):
                    library.work()
                library.work()
        counts.append(len(context.diagnostics))

    threads = [threading.Thread(target=record_calls) for _ in range(6)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert counts == [50] * 6
    assert library.work is original


def test_worker_that_enters_the_context_of_the_block_is_recorded(instrumentor, library):
    def run_worker():
        with context:
            library.work()

    with create_context() as context, instrumentor.instrument(False):
        thread = threading.Thread(target=run_worker)
        thread.start()
        thread.join()
    assert Run(context).statuses == {"work": "ok"}


def test_external_patch_over_the_wrapper_is_preserved_without_double_recording(
    instrumentor, library
):
    with instrumentor.instrument(False):
        wrapper = library.work
        library.work = external_wrapper = lambda: wrapper()
    assert library.work is external_wrapper
    with create_context() as context, instrumentor.instrument(False):
        library.work()
    assert len(Run(context).passes) == 1


def test_traceback_and_stacklevel_skip_the_wrapper(instrumentor, library):
    with create_context(), instrumentor.instrument(False):
        with pytest.raises(ZeroDivisionError) as raised:
            library.work(lambda: 1 / 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            library.emit_warning()
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][1:] == ["work", "<lambda>"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("failure_mode", ["missing", "plan", "on_exit"])
def test_hook_failure_adds_one_notification(instrumentor, library, failure_mode):
    if failure_mode == "missing":
        register_planner(instrumentor, "some_library:gone", "some_library:Gone.too")(
            lambda call: None
        )
    elif failure_mode == "plan":
        register_planner(instrumentor, "some_library:work")(lambda call: call.args[5])
    else:
        register_planner(instrumentor, "some_library:work")(
            lambda call: CallPlan("work", on_exit=lambda *_: 1 / 0)
        )
    with create_context() as context, instrumentor.instrument(False):
        assert [library.work(), library.work()] == [7, 7]
    [notification] = Run(context).notification_texts
    assert Run(context).notification_ids == ["DIAG951"]
    assert_mentions(notification, "some_library 9.9", "some_library.")
