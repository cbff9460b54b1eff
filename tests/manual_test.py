"""Runs each page's examples in order, in a folder of the page's own."""

import os
import pathlib
import re
import runpy
import shlex
import subprocess
from unittest import mock

from absl.testing import absltest, parameterized

from morphtools.channels import rules
from morphtools.cloud import compiler
from morphtools.costs import hardware, registry
from morphtools.selection import scores
from tests import catalogue, kit
from tests.cli.running import run

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def readers_own_files():
    """Saves the model that the README's reader brings along, and returns their data."""
    model = catalogue.build("chain")
    model.save("model.keras")
    return {"examples": kit.inputs_for(model, 16)}


class ManualTest(parameterized.TestCase):
    @parameterized.named_parameters((page.stem, page) for page in PAGES)
    def test_examples(self, page):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.create_tempdir())
        for table in (rules.RULES, scores.SCORES, registry.COSTS, hardware.HARDWARE):
            self.enter_context(mock.patch.dict(table))  # An example registers its own.
        names = readers_own_files() if page.stem == "README" else {}
        # `console` is for what needs a TPU VM, and `text` for what is no example.
        for kind, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.S):
            self.assertIn(kind, ("python", "sh", "yaml", "json", "console", "text"))
            if kind == "python":
                # From a file, because AutoGraph reads a function's source.
                names = runpy.run_path(self.create_tempfile(content=code).full_path, names)
            elif kind == "yaml":
                pathlib.Path(re.match(r"# (\S+)\n", code)[1]).write_text(code)
            elif kind == "sh":
                for line in filter(None, code.splitlines()):
                    self.check_command(*shlex.split(line, comments=True))

    def check_command(self, program, *arguments):
        """Installs and make targets are steps of .ci/run, so here they only have to exist."""
        if program == "make":
            subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
        elif program == "pip":
            extra = re.fullmatch(r"\.(?:\[(\w+)\])?", arguments[1])[1] or "dependencies"
            self.assertIn(f"\n{extra} = [", (ROOT / "pyproject.toml").read_text())
        elif "compile" not in arguments or compiler.is_installed():
            self.assertEqual(program, "morphtools")
            status, text = run(*arguments)
            self.assertEqual(status, 0, text)

    @parameterized.named_parameters((page.stem, page) for page in PAGES)
    def test_links(self, page):
        for target in re.findall(r"\]\((?!https:)(.+?)\)", page.read_text("utf-8")):
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            self.assertTrue(path.exists(), target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
                self.assertIn(anchor, [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles])


if __name__ == "__main__":
    absltest.main()
