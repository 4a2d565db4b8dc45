"""The entry script of the program's main process: `python launch.py JOB_DIRECTORY`."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # This script's directory. The program's directory replaces it.
    startup_modules = set(sys.modules)

    import contextlib
    import gc

    # The imports create thousands of objects and no garbage.
    was_collecting = gc.isenabled()
    gc.disable()

    from diagnostics.runner.job import JobDirectory
    from diagnostics.runner.program import drop_internal_frames, run_as_main
    from diagnostics.runner.session import Session

    directory = JobDirectory(sys.argv[1])
    session = Session(directory)
    if was_collecting:
        if gc.get_freeze_count() == 0:
            # Move the imported objects to the oldest generation, so young collections skip them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
    try:
        with session.start_as_main():
            run_as_main(session.job.program, startup_modules)
    except BaseException as exception:
        if type(exception) is KeyboardInterrupt:
            with contextlib.suppress(OSError):
                directory.interrupt_marker.touch()
        # Python prints it and chooses the exit status, as for any program.
        drop_internal_frames(exception)
        raise
