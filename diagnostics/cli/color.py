"""The `--color` option."""

import argparse

_COLOR_BY_CHOICE = {"auto": None, "always": True, "never": False}


def add_color_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--color",
        choices=list(_COLOR_BY_CHOICE),
        default="auto",
        help="when to use color (default: auto, which uses color on a terminal and respects "
        "NO_COLOR and FORCE_COLOR)",
    )


def get_color(args: argparse.Namespace) -> bool | None:
    """Return whether to use color, or None if that depends on the stream."""
    return _COLOR_BY_CHOICE[args.color]
