"""Installs the last commit in each way that users do, and runs the command outside the checkout.

`make test-installs` runs this. It needs a package index, and so pytest leaves it out.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import unittest

ROOT = pathlib.Path(__file__).resolve().parents[1]
UNSET = ("PYTHONPATH", "TF_CPP_MIN_LOG_LEVEL")


class InstallTest(unittest.TestCase):
    def run_there(self, program, *arguments, status=0):
        command = [self.folder / "env/bin" / program, *arguments]
        variables = {name: value for name, value in os.environ.items() if name not in UNSET}
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def install(self, *requirements):
        """Returns what the installed package then holds."""
        self.run_there("pip", "uninstall", "--yes", "morphtools")
        self.run_there("pip", "install", "--no-compile", *requirements)
        (package,) = self.folder.glob("env/lib/python3.??/site-packages/morphtools")
        return contents(package)

    def test_wheel_sdist_and_git_url(self):
        self.folder = pathlib.Path(tempfile.mkdtemp())
        self.addCleanup(subprocess.run, ["rm", "-rf", self.folder])
        subprocess.run(["git", "clone", "--quiet", ROOT, self.folder / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "venv", self.folder / "env"], check=True)
        source = contents(self.folder / "clone/morphtools")
        self.assertIn("py.typed", source)
        self.run_there("pip", "install", "build")
        self.run_there("python", "-m", "build", "clone", "--outdir", "dist")
        (wheel,), (sdist,) = (self.folder.glob(f"dist/*.{kind}") for kind in ("whl", "tar.gz"))

        self.assertEqual(self.install(wheel), source)
        self.assertIn("demo extra", self.run_there("morphtools", "demo", status=2).stderr)
        # All three install the very same files, so one run of each command speaks for all.
        self.assertEqual(self.install(sdist), source)
        self.assertEqual(self.install(f"morphtools[demo] @ git+{ROOT.as_uri()}"), source)

        demo = self.run_there("morphtools", "demo", "--out", "run")
        # Piped, it has none of TensorFlow's messages, and no bar or colour.
        ours = ("Training a", "Kept whole", "Shrinking it", "epoch ")
        self.assertEqual([x for x in demo.stderr.splitlines() if not x.startswith(ours)], [])
        self.assertNotRegex(demo.stdout + demo.stderr, "[\x1b━]")
        metrics = json.loads((self.folder / "run/metrics.json").read_text())
        self.assertAlmostEqual(
            metrics["after"]["flops"] / metrics["before"]["flops"], 0.245, delta=0.005
        )
        before, after = (metrics[side]["metrics"]["accuracy"] for side in ("before", "after"))
        self.assertGreaterEqual(after, max(before, 0.98) - 0.01)
        profile = self.run_there("morphtools", "profile", "run/model.keras", "--json")
        self.assertEqual(2 * json.loads(profile.stdout)["macs"], metrics["after"]["flops"])
        check = self.run_there("morphtools", "check", "run/model.keras", "--json")
        self.assertTrue(json.loads(check.stdout)["ok"])
        self.assertEqual(profile.stderr + check.stderr, "")


def contents(package):
    files = (path for path in package.rglob("*.*") if "__pycache__" not in path.parts)
    return {path.relative_to(package).as_posix(): path.read_bytes() for path in files}


if __name__ == "__main__":
    unittest.main()
