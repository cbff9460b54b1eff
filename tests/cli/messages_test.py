"""What the command and the library print: warnings, the words of flags, and names as text."""

import contextlib
import dataclasses
import io
import os
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools._util.progress_bar import ProgressBar
from morphtools.cli import arguments, messages
from morphtools.errors import printable
from tests.cli.running import run

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
NAME, SHOWN = "[red]a\x1b[31m\u202e\n:x:", r"[red]a\x1b[31m\u202e\n:x:"


class WordsTest(parameterized.TestCase):
    @parameterized.parameters(
        (
            "prune",
            "Pass some as data=, or use morphtools.shrink.",
            "Pass some as --data, or use morphtools shrink.",
        ),
        (
            "prune",
            "max_drop needs validation_data, and data.",
            "--max_drop needs --validation_data, and data.",
        ),
        ("prune", 'Choose cost="time".', "Choose --cost time."),
        ("prune", "Pass trust=True, or to the command --trust.", "Pass --trust."),
        (
            "shrink",
            "Use morphtools.prune(model, score='gate').",
            "Use morphtools prune --score gate.",
        ),
        ("shrink", "Pass resume=True, or keep=[name].", "Pass --resume, or --keep LAYER."),
        (
            "shrink",
            "Pass checkpoint_dir. Remove validation_split.",
            "Pass --out. Remove validation_split.",
        ),
    )
    def test_arguments_become_flags(self, command, python, expected):
        flags = vars(arguments.parser().parse_args([command, "file"]))
        self.assertEqual(messages.in_flags(python, flags), expected)

    @parameterized.parameters(
        "Cannot read validation_data.npz, nor runs/cost=3/log_dir.",
        "Line 2 reads 'the data=3 of max_drop here'.",
        "Call model.compile(loss=..., metric=...) first, with scale=True.",
    )
    def test_paths_quotations_and_code_stay(self, text):
        flags = vars(arguments.parser().parse_args(["prune", "file"]))
        self.assertEqual(messages.in_flags(text, flags), text)

    def test_only_what_a_terminal_acts_on_is_escaped(self):
        self.assertEqual(printable(NAME + "\r\x9b\udce9"), SHOWN + r"\r\x9b\xe9")
        self.assertEqual(printable(plain := "café 層\u3000نمی\u200cشود C:\\x"), plain)

    def test_errors_of_the_library_are_text(self):
        error = mt.MorphtoolsError("Keras says \x1b[1mno\x1b[0m to\n  a\x1b]0;title\a")
        self.assertEqual(str(error), "Keras says no to\n  a\\x1b]0;title\\x07")

    @parameterized.parameters("0", "1")
    def test_progress_is_text(self, is_terminal):
        out, terminal = io.StringIO(), {"TTY_COMPATIBLE": is_terminal, "TERM": "xterm"}
        with contextlib.redirect_stderr(out), mock.patch.dict(os.environ, terminal):
            bar = ProgressBar(verbose=True)
            with bar.bar("") as update:
                update(completed=1, description=NAME)
            bar.say(NAME)
        self.assertEqual(out.getvalue().count(SHOWN) > 1, is_terminal == "1")
        self.assertEndsWith(out.getvalue(), f"{SHOWN}\n")


class CommandTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.create_tempdir())
        keras.utils.set_random_seed(0)
        body = [layers.Dense(16, "relu"), layers.Dense(3, name="last")]
        self.model = keras.Sequential([keras.Input((4,)), *body])
        self.model.compile("adam", "mse", metrics=[keras.metrics.MeanAbsoluteError(NAME)])
        self.model.save("m.keras")

    def test_each_call_gives_the_warning_that_python_gives(self):
        with self.assertWarnsRegex(UserWarning, "as data=, .* morphtools.shrink"):
            mt.prune(self.model, 0.1)
        with warnings.catch_warnings(record=True):
            for out in ("a.keras", "b.keras"):
                _, text = run("prune", "m.keras", "--budget", "0.1", "--out", out)
                self.assertRegex(text, "morphtools: warning: .*as --data, .* morphtools shrink")

    @parameterized.parameters(
        (0, "prune m.keras --budget 0.5 --validation_data d.npz --out NAME.keras"),
        (2, "prune odd.keras --budget 0.5 --out small.keras"),
        (0, "profile m.keras --compare NAME/m.keras"),
        (2, "profile m.keras NAME"),
        (2, "profile NAME"),
    )
    def test_names_reach_the_terminal_as_text(self, expected, line):
        np.savez("d.npz", x=X, y=X[:, :3], **{NAME: X})
        keras.Sequential([keras.Input((4,)), layers.Dense(2, name=NAME)]).save("odd.keras")
        os.symlink(".", NAME)
        status, text = run(*(word.replace("NAME", NAME) for word in line.split()))
        self.assertEqual(status, expected, text)
        self.assertNotRegex(text, "[\x1b\u202e]|\n:x:")
        self.assertIn(SHOWN.partition(r"\n")[0], text)

    def test_answers_show_names_as_text(self):
        profile, report = mt.profile(self.model), mt.check(self.model, "prunable")
        renamed = tuple(dataclasses.replace(each, name=NAME) for each in profile.layers)
        profile = dataclasses.replace(profile, layers=renamed, uncounted=(NAME,))
        for answer in (
            profile,
            profile.beside(profile),
            dataclasses.replace(report, model=NAME),
            dataclasses.replace(mt.explain(self.model, "last"), text=NAME),
        ):
            self.assertNotRegex(str(answer), "[\x1b\u202e]|\n:x:")
            self.assertIn(SHOWN, str(answer))


if __name__ == "__main__":
    tf.test.main()
