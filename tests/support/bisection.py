"""A program with 20 `should_run` steps, for `diagnostics bisect`."""

from tests.support.programs import DIAGNOSTICS, run_command, write_script

# Each run appends one byte to the file `trials`.
PROGRAM = """
    import os, sys
    from diagnostics import should_run
    print("chatter")
    with open("trials", "a") as trials:
        trials.write(".")
    ran = [index for index in {steps} if should_run(f"rule-{{index}}")]
    {last_line}
"""
VARYING_STEPS = "range(os.path.getsize('trials'), 21)"


def run_bisect(last_line, *options, steps="range(1, 21)"):
    """Bisect the program in the working directory. In `last_line`, `ran` lists the steps run."""
    write_script(PROGRAM.format(steps=steps, last_line=last_line))
    return run_command(*DIAGNOSTICS, "bisect", *options, "script.py")
