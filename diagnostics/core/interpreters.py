"""Whether this is the main interpreter. Some extension modules load only there."""

import _interpreters

IS_MAIN_INTERPRETER = _interpreters.get_current()[0] == _interpreters.get_main()[0]
