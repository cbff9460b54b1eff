import pathlib
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from morphtools._util import size_limits
from morphtools.errors import MorphtoolsError
from morphtools.readers import tables, text_files

TEXTS = ["a café, moving", '"dull" plot']


class TextFilesTest(parameterized.TestCase):
    def read(self, content, encoding="utf-8", name="examples.tsv"):
        path = pathlib.Path(self.create_tempdir()) / name
        path.write_bytes(content.encode(encoding))
        (texts, *labels), _ = text_files.read(tables.read(path, of_texts=True))
        return np.asarray(texts).tolist(), labels[0].tolist() if labels else None

    @parameterized.parameters(
        'a café, moving\t1\n"dull" plot\t0',
        '\ufeffsentence\tlabel\r\n\r\na café, moving \t 1\r\n"dull" plot\t0\t\r\n',
        'sentence\tlabel\ra café, moving\t1.0\r"dull" plot\t0.0\r',
        '1\ta café, moving\n0\t"dull" plot\n',
        '"label"\t"sentence"\n"1"\t"a café, moving"\n"0"\t"""dull"" plot"\n',
        '0\t1\na café, moving\t1\n"dull" plot\t0',
        '\t0\t1\n7\ta café, moving\t1\n3\t"dull" plot\t0',
        'text,label\n"a café, moving",1\n"""dull"" plot",0\n,\n',
        '1;a café, moving\n0;"""dull"" plot"',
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
        ("good film\t\nbad\t0\nfine\t1", "line 1, reads 'good film'"),
        ("good\tn/a\nbad\t0\nfine\t1", "line 1"),
        ("good film\tyes\nbad film\tno", "Column 2 seems to hold names of classes"),
        ("text,label\ngood film,pos\nbad film,neg\nfine film,pos", "'label' seems to hold names"),
        ("Reviews\ntext\tlabel\ngood\t1\nbad\t0", "line 1, .* Expected 2 columns"),
        ("text\tlabel\tnote\ngood one\t1\tsure\nbad one\t0\tsure", "'note' seems to hold"),
        ("good,1\nbad, really,0\nfine,1", "line 2, .* quotation marks around"),
        ('good,1\n"bad,0\nfine,1', "line 2, .* do not pair up"),
        ("good\t1\t4\nbad\t0\t2", "1 columns of texts and 2 of numbers"),
        ("text\tlabel\n\t1\n\t0", "numbers alone"),
        (" \n", "is empty"),
        (f"good\t{'9' * 400}\nbad\t1", "line 1, has a label of 400 digits, and the limit is 18"),
    )
    def test_bad_tables_are_not_taken_for_texts(self, content, message):
        with self.assertRaisesRegex(MorphtoolsError, message):
            self.read(content)

    @parameterized.parameters(
        ("{}\t{}", "", None),
        ("{},{}", "query,passage\n", None),
        ("{}\t{}\t{}", "q\tp\tscore\n", [0.5, 2.25, -1.0]),
        ("{2}\t{0}\t{1}", "", [1, 0, 1]),
    )
    def test_pairs(self, form, header, labels):
        pairs = [["what is a", "what is a", "who is b"], ["a is so", "c is not", "b is he"]]
        rows = map(form.format, *pairs, labels or [0] * 3)
        self.assertEqual(self.read(header + "\n".join(rows), name="a.txt"), (pairs, labels))

    def test_one_column_and_texts_of_several_lines(self):
        content = 'text\n"one, two"\n"three\nfour five"\n'
        self.assertEqual(self.read(content, name="a.csv"), (["one, two", "three\nfour five"], None))
        self.assertEqual(self.read('"a\nb"\t1\nc\t0\nd\t0\ne\t1')[0], ["a\nb", "c", "d", "e"])

    def test_prose_with_a_comma_on_each_line_is_no_table(self):
        texts = ["well, yes", "oh, no", "so, maybe"]
        self.assertEqual(self.read("\n".join(texts), name="a.txt"), (texts, None))

    def test_long_labels_stay_exact(self):
        self.assertEqual(self.read(f"a\t{10**17 + 1}\nb\t0")[1], [10**17 + 1, 0])

    @parameterized.parameters(
        ("TEXT_BYTES", 2**20, 2**20 // 4, "limit of 1 MiB"),
        ("TEXT_LINES", 9, 9, "line 10, is past the limit of 9 lines"),
        ("LINE_LENGTH", 4, 1, "line 2, is past the limit .* of 4 characters"),
    )
    def test_limits(self, name, limit, lines, message):
        with mock.patch.object(size_limits, name, limit):
            self.assertLen(self.read("abc\n" * lines)[0], lines)
            with self.assertRaisesRegex(MorphtoolsError, message):
                self.read("abc\n" * lines + "abcde")

    @parameterized.parameters("latin-1", "utf-16", "utf-16-le")
    def test_bad_encodings_are_named(self, encoding):
        with self.assertRaisesRegex(MorphtoolsError, "not UTF-8"):
            self.read("café", encoding)


if __name__ == "__main__":
    absltest.main()
