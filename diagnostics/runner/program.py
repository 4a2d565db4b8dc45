"""Execution of a script, a module or a code string, exactly as `python` does it.

`runpy.run_path` is not sufficient: it restores `__main__` and `sys.argv[0]` after the script's last
line, although threads, `pickle` and exit handlers still need them.
"""

import builtins
import io
import linecache
import os
import pkgutil
import runpy
import sys
import textwrap
import types
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader, SourcelessFileLoader

from diagnostics.core.source_files import is_internal_file
from diagnostics.runner.job import CommandLine


def run_as_main(program: CommandLine, startup_modules: set[str]) -> None:
    """Run `program` as `__main__`. `startup_modules` were imported before this library."""
    flag, name, arguments = program
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main_module)["__builtins__"] = builtins
    interpreter_arguments = sys.orig_argv[: -len(sys.argv)]
    sys.orig_argv = [*interpreter_arguments, *flag.split(), name, *arguments]
    sys.argv[:] = [flag or name, *arguments]
    path = os.path.abspath(name) if sys.platform == "win32" else os.path.join(os.getcwd(), name)
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # As `python -m` does.
    if flag == "-c":
        _prepend_to_path("", startup_modules)
        _run_code(name, main_module)
    elif flag == "-m":
        _prepend_to_path(os.getcwd(), startup_modules)
        run_module(name)
    elif pkgutil.get_importer(path) is not None:  # A directory or zip file with a `__main__.py`.
        sys.path.insert(0, path)
        run_module("__main__", alter_argv=False)
    else:
        sys.path_importer_cache.pop(path, None)
        _prepend_to_path(os.path.dirname(os.path.realpath(path)), startup_modules)
        _run_script(path, main_module)


def drop_internal_frames(exception: BaseException) -> None:
    """Remove this library's outermost frames from the traceback of `exception`."""
    entry = exception.__traceback__
    while entry is not None and is_internal_file(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    BaseException.with_traceback(exception, entry)


def _prepend_to_path(directory: str, startup_modules: set[str]) -> None:
    """Put `directory` first in `sys.path`, unless Python's safe-path option is set."""
    if not sys.flags.safe_path:
        sys.path.insert(0, directory)
        unload_shadowed_modules(directory, startup_modules)


def unload_shadowed_modules(directory: str, startup_modules: set[str]) -> None:
    """Remove from `sys.modules` the modules that the program has its own version of in `directory`.

    `startup_modules` stay, because the program would get them without this library too.
    """
    for name in sys.modules.keys() - startup_modules:
        if "." not in name and _is_shadowed(name, directory):
            del sys.modules[name]


def _is_shadowed(name: str, directory: str) -> bool:
    """Return whether `directory` has a different module called `name`, such as `diagnostics.py`."""
    loaded_spec = getattr(sys.modules[name], "__spec__", None)
    program_spec = PathFinder.find_spec(name, [directory])
    return bool(
        loaded_spec
        and program_spec
        and loaded_spec.has_location
        and program_spec.origin not in (None, loaded_spec.origin)
    )


def _run_code(source: str, main_module: types.ModuleType) -> None:
    vars(main_module).update(__loader__=BuiltinImporter)
    source = textwrap.dedent(source)
    code = compile(source, "<string>", "exec", dont_inherit=True)
    # Tracebacks then quote the code.
    linecache._register_code(code, source, "<string>")  # type: ignore[attr-defined]
    exec(code, vars(main_module))


def _run_script(path: str, main_module: types.ModuleType) -> None:
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    vars(main_module).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main_module)["__cached__"] = None
    if is_compiled:
        code = loader.get_code("__main__")
        assert code is not None
    else:
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main_module))
