import pathlib

from absl.testing import absltest, parameterized

from morphtools.cli import text_files
from morphtools.errors import MorphtoolsError

TEXTS = ["a café, moving", '"dull" plot']


class TextFilesTest(parameterized.TestCase):
    def read(self, content, encoding="utf-8"):
        path = pathlib.Path(self.create_tempdir()) / "examples.tsv"
        path.write_bytes(content.encode(encoding))
        texts, labels = text_files.read(path)
        return texts.tolist(), None if labels is None else labels.tolist()

    @parameterized.parameters(
        'a café, moving\t1\n"dull" plot\t0',
        '\ufeffsentence\tlabel\r\n\r\na café, moving \t 1\r\n"dull" plot\t0\t\r\n',
        'sentence\tlabel\ra café, moving\t1.0\r"dull" plot\t0.0\r',
        '1\ta café, moving\n0\t"dull" plot\n',
        '"label"\t"sentence"\n"1"\t"a café, moving"\n"0"\t"""dull"" plot"\n',
    )
    def test_a_table_as_it_is_saved(self, content):
        self.assertEqual(self.read(content), (TEXTS, [1, 0]))

    def test_texts_alone_may_hold_tabs_commas_and_numbers(self):
        texts = [*TEXTS, "chapter\t3", "it sold 1,000", "1999"]
        self.assertEqual(self.read("\n\t".join(texts)), (texts, None))

    @parameterized.parameters(
        ("good\t1\n\nbad\tn/a\nfine\t1", r"line 3, reads 'bad\\tn/a'"),
        ("good\t1\nbad\t\nfine\t1\npoor\t0", "line 2, reads 'bad'"),
        ("good\t1\nbad\t0.5\nfine\t1", "line 2"),
        ("good\tyes\nbad\tno", "line 2"),
        ("Reviews\ntext\tlabel\ngood\t1\nbad\t0", "line 2"),
        ("text\tlabel\tnote\ngood\t1\tsure\nbad\t0\tsure", "line 2"),
        ("text;label\ngood;1\nbad;0", "commas or semicolons"),
        ("1,good\n0,bad", "commas or semicolons"),
        (" \n", "is empty"),
    )
    def test_bad_tables_are_not_taken_for_texts(self, content, message):
        with self.assertRaisesRegex(MorphtoolsError, message):
            self.read(content)

    @parameterized.parameters("latin-1", "utf-16", "utf-16-le")
    def test_bad_encodings_are_named(self, encoding):
        with self.assertRaisesRegex(MorphtoolsError, "not UTF-8"):
            self.read("café", encoding)


if __name__ == "__main__":
    absltest.main()
