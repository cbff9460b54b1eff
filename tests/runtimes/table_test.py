import json
import os
import pathlib
from unittest import mock

from absl.testing import absltest, parameterized

from morphtools.runtimes import table

SAMPLE = pathlib.Path(__file__).parents[1] / "samples" / "timings_v1.json"


class TableTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.path = self.folder / "timings.json"

    def test_reads_and_writes_version_1(self):
        stored = json.loads(SAMPLE.read_text())
        self.assertEqual(table.Table(str(SAMPLE)).entries, stored["entries"])
        table.Table(str(self.path), stored["about"]).add(stored["entries"])
        self.assertEqual(json.loads(self.path.read_text()), stored)
        self.assertEqual(os.listdir(self.folder), [self.path.name])

    def test_keeps_what_another_process_has_added(self):
        first, second = table.Table(str(self.path)), table.Table(str(self.path))
        first.add({"a": [1.0]})
        second.add({"b": [2.0]})
        self.assertEqual(table.Table(str(self.path)).entries, {"a": [1.0], "b": [2.0]})

    @parameterized.parameters(
        ('{"format": "morph', "not valid JSON"),
        ("[]", "no table of timings"),
        ('{"format": "morphtools.timings", "version": 2}', "reads up to 1"),
        ('{"format": "morphtools.timings", "version": 1, "entries": {"a": [NaN]}}', "no times"),
    )
    def test_damaged_file_is_replaced_with_a_warning(self, text, message):
        self.path.write_text(text)
        with self.assertWarnsRegex(UserWarning, f"{message}.*taken anew"):
            table.Table(str(self.path)).add({"b": [2.0]})
        self.assertEqual(table.Table(str(self.path)).entries, {"b": [2.0]})

    def test_folder_that_cannot_be_written_only_warns(self):
        self.path.write_text("")
        timings = table.Table(str(self.path / "under a file.json"))
        with self.assertWarnsRegex(UserWarning, "MORPHTOOLS_CACHE"):
            timings.add({"a": [1.0]})
        self.assertEqual(timings.entries, {"a": [1.0]})

    def test_each_machine_runtime_and_version_has_its_own(self):
        variables = {"MORPHTOOLS_CACHE": "", "XDG_CACHE_HOME": str(self.folder)}
        self.enter_context(mock.patch.dict(os.environ, variables))
        table.cached("a", {"v": "1"}).add({"op": [1.0]})
        self.assertLen(os.listdir(self.folder / "morphtools"), 1)
        self.assertNotEmpty(table.cached("a", {"v": "1"}).entries)
        self.assertEmpty(table.cached("b", {"v": "1"}).entries)
        self.assertEmpty(table.cached("a", {"v": "2"}).entries)
        with mock.patch("platform.node", lambda: "another"):
            self.assertEmpty(table.cached("a", {"v": "1"}).entries)


if __name__ == "__main__":
    absltest.main()
