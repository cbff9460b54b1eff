"""The examples that need KerasHub are in hub/examples_test.py."""

from absl.testing import absltest

from tests import examples


class ExamplesTest(absltest.TestCase):
    def test_own_classes(self):
        shown = examples.run("own_classes", self.create_tempdir().full_path, "--epochs", 3)
        self.assertBetween(shown["FLOPs left"][0], 23, 25)
        before, after = shown["Squared error"]
        self.assertLess(after, 1.3 * before)


if __name__ == "__main__":
    absltest.main()
