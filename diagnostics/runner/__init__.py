"""The implementation of `diagnostics run`, which records an unmodified Python program.

The program's main process runs `launch`, `program` and a `session`. Each of its `children` runs
`join` and a session. The supervisor process runs `supervisor`, `log` and `verdict`. They
communicate through the files of a `job`.
"""
