"""Builds the optional C module. All else about the package is in pyproject.toml."""

import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

QUIET = Extension(
    "diagnostics.core._quiet",
    ["diagnostics/core/_quiet.c"],
    optional=True,
    py_limited_api=True,
)
HAS_STABLE_ABI = platform.python_implementation() == "CPython" and not sysconfig.get_config_var(
    "Py_GIL_DISABLED"
)


class CleanBuildExtension(build_ext):
    """Removes the previous binary first, so that a failed build leaves no stale one in use."""

    def run(self) -> None:
        build_path = Path(self.build_lib, self.get_ext_filename(QUIET.name))
        for binary in build_path, Path(self.get_ext_fullpath(QUIET.name)):
            binary.unlink(missing_ok=True)
        super().run()


if HAS_STABLE_ABI:
    setup(
        ext_modules=[QUIET],
        cmdclass={"build_ext": CleanBuildExtension},
        options={"bdist_wheel": {"py_limited_api": "cp314"}},
    )
else:
    setup()
