"""Loading of the entry points in the `diagnostics.integrations` group, including built-in ones.

The name of an entry point is a module. Its value is a function `(*, verify, check_outputs)` that
returns a context manager, which is entered once the module and its parent packages are imported.
"""

import contextlib
import contextvars
import itertools
import pkgutil
import sys
from collections.abc import Iterable, Iterator

from diagnostics.core.notifications import Notification
from diagnostics.core.recorder import Recorder
from diagnostics.core.text import summarize_exception
from diagnostics.instrumentation.patching import ImportHook, is_being_imported
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import CANNOT_HOOK
from diagnostics.runner.job import Job


class Plugins:
    """A context manager that enters each integration of `job` when its module is imported.

    It must be entered inside the run's context.
    """

    def __init__(self, job: Job, recorder: Recorder) -> None:
        self._job = job
        self._recorder = recorder
        self._pending_entry_points: dict[str, list[str]] = {}
        for module, entry_point in job.integrations:
            self._pending_entry_points.setdefault(module, []).append(entry_point)
        self._hook = ImportHook(
            _include_parents(self._pending_entry_points), self._on_module_imported
        )
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        # The import may happen in any thread, or inside one of the program's own contexts.
        self._variable_context = contextvars.copy_context()
        self._hook.install()
        self._on_module_imported("")

    def __exit__(self, *exception: object) -> None:
        self._hook.uninstall()
        self._exit_stack.close()

    def _on_module_imported(self, _: str) -> None:
        """Enter the integrations whose module and its parent packages are all initialized."""
        for module in sorted(self._pending_entry_points.keys() & sys.modules.keys()):
            if not any(map(is_being_imported, _include_parents([module]))):
                self._enter_integrations(module)

    def _enter_integrations(self, module: str) -> None:
        for entry_point in self._pending_entry_points.pop(module, ()):
            variable_context = self._variable_context.copy()
            with self._notify_on_failure(module, entry_point):
                exit_stack = variable_context.run(self._enter_integration, entry_point)
                self._exit_stack.callback(
                    self._exit_integration, variable_context, exit_stack, module, entry_point
                )

    def _enter_integration(self, entry_point: str) -> contextlib.ExitStack:
        """Call the function that `entry_point` names, and enter the context manager it returns."""
        # An entry point's value may end with extras in brackets.
        integration = pkgutil.resolve_name(entry_point.partition("[")[0].replace(" ", ""))
        exit_stack = contextlib.ExitStack()
        exit_stack.enter_context(
            integration(verify=self._job.verify, check_outputs=self._job.check_outputs)
        )
        return exit_stack

    def _exit_integration(
        self,
        variable_context: contextvars.Context,
        exit_stack: contextlib.ExitStack,
        module: str,
        entry_point: str,
    ) -> None:
        with self._notify_on_failure(module, entry_point):
            variable_context.run(exit_stack.close)

    @contextlib.contextmanager
    def _notify_on_failure(self, module: str, entry_point: str) -> Iterator[None]:
        """Convert an exception in the block to a notification about `entry_point`."""
        try:
            yield
        except (Exception, SystemExit) as error:
            reraise_interruption(error)
            cause = summarize_exception(error)
            text = f"Could not record {module}: its integration {entry_point} raised {cause}"
            self._recorder.notify(Notification(CANNOT_HOOK, entry_point, text))


def _include_parents(modules: Iterable[str]) -> frozenset[str]:
    """Return the names in `modules`, and the names of the packages that contain them."""
    return frozenset(
        name
        for module in modules
        for name in itertools.accumulate(module.split("."), "{}.{}".format)
    )
