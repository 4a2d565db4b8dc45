"""Regenerate docs/images/terminal.png and page.png from the demo: `python docs/screenshots.py`.

It requires the `dev` extra and Chromium. vscode.png is a manual screenshot of the same log.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

DOCS_DIRECTORY = Path(__file__).resolve().parent
DEMO_SCRIPT = "examples/onnx_pipeline.py"
LOG_PATH = "out/broken.sarif"
COLUMN_COUNT = 104

# Black, red, green, yellow, blue, magenta, cyan, white.
ANSI_COLORS = ["171b21", "ff8a8a", "6bd08f", "ecbb55", "7db1ff", "d2a8ff", "66d0dc", "e3e7ed"]
TERMINAL_TEMPLATE = """<pre style="display: inline-block; margin: 0; padding: 18px 20px;
color: {foreground}; background: {background}; font: 15px/18px 'DejaVu Sans Mono', monospace"
>{code}</pre>"""


def run_python(directory: Path, *arguments: str) -> str:
    """Run Python with `arguments` in `directory`, with color enabled, and return its output."""
    environment = os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(COLUMN_COUNT), "TERM": "xterm"}
    environment.pop("NO_COLOR", None)
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=directory, env=environment, encoding="utf-8")


def capture_terminal(page: Page, directory: Path) -> None:
    output = run_python(directory, "-m", "diagnostics", "show", LOG_PATH)
    console = Console(file=io.StringIO(), record=True)
    console.print(
        Text.from_ansi(f"$ diagnostics show {LOG_PATH}\n{output.rstrip()}"), soft_wrap=True
    )
    colors = [tuple(bytes.fromhex(color)) for color in ANSI_COLORS]
    theme = TerminalTheme(colors[0], colors[-1], colors)
    page.set_content(
        console.export_html(theme=theme, code_format=TERMINAL_TEMPLATE, inline_styles=True)
    )
    page.locator("pre").screenshot(path=DOCS_DIRECTORY / "images/terminal.png")


def capture_page(page: Page, directory: Path) -> None:
    run_python(directory, "-m", "diagnostics", "show", LOG_PATH, "-o", "page.html")
    page.goto((directory / "page.html").as_uri())
    page.locator("#verdict .cause a[href^='#pass']").first.click()
    page.locator("#selection h2").first.wait_for()
    page.mouse.move(0, 0)
    page.screenshot(path=DOCS_DIRECTORY / "images/page.png")


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the PATH")
    with tempfile.TemporaryDirectory() as directory_name, sync_playwright() as driver:
        directory = Path(directory_name)
        shutil.copytree(DOCS_DIRECTORY.parent / "examples", directory / "examples")
        run_python(directory, DEMO_SCRIPT)
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        for capture in (capture_terminal, capture_page):
            capture(
                browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), directory
            )


if __name__ == "__main__":
    main()
