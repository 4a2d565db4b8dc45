"""The `co_flags` bits that recording reads. `inspect` defines them too, but is slow to import."""

CO_VARARGS = 0x4
CO_GENERATOR = 0x20
CO_COROUTINE = 0x80
CO_ASYNC_GENERATOR = 0x200
