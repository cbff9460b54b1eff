import os
import pathlib
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from PIL import ExifTags, Image, ImageOps

import morphtools as mt
from morphtools._util import listing
from morphtools.cli import image_decoding, image_folders
from morphtools.training import data
from morphtools.training.arrays import Reader, Rows
from tests.cli.command_test import CommandCase

# Red on the left and blue on the right.
PICTURE = np.repeat(np.uint8([[[255, 0, 0]] * 16 + [[0, 0, 255]] * 16]), 16, 0)


class DecodingTest(parameterized.TestCase, tf.test.TestCase):
    def read(self, image, name, shape=(16, 32, 3), **options):
        path = os.path.join(self.create_tempdir(), name)
        image.save(path, **options)
        self.assertTrue(image_decoding.is_image_name(name))
        return image_decoding.images([path], shape)[:][0]

    @parameterized.parameters(
        ("a.tif", "RGB"),
        ("a.TIFF", "CMYK"),
        ("a.jfif", "RGB"),
        ("a.jpg", "CMYK"),
        ("a.bmp", "P"),
        ("a.gif", "P"),
        ("a.ppm", "RGB"),
        ("a.webp", "RGBA"),
        (os.fsdecode(b"caf\xe9.png"), "RGB"),
    )
    def test_formats(self, name, mode):
        pixels = self.read(Image.fromarray(PICTURE).convert(mode), name)
        self.assertAllClose(pixels[:, [2, -2]], PICTURE[:, [2, -2]], atol=8)

    @parameterized.parameters("a.jpg", "a.png", "a.tif", "a.webp")
    def test_exif_rotation(self, name):
        exif = Image.Exif()
        exif[0x0112] = 6
        pixels = self.read(Image.fromarray(np.rot90(PICTURE)), name, exif=exif)
        self.assertAllClose(pixels[:, [2, -2]], PICTURE[:, [2, -2]], atol=8)

    def test_transparency_is_white_unless_the_model_takes_it(self):
        image = Image.new("RGBA", (2, 2), (255, 0, 0, 51))
        self.assertAllEqual(self.read(image, "a.png")[0, 0], [255, 204, 204])
        self.assertAllEqual(self.read(image, "a.png", (2, 2, 4))[0, 0], [255, 0, 0, 51])
        palette = Image.new("P", (2, 2))
        self.assertAllEqual(self.read(palette, "a.gif", (2, 2, 1), transparency=0)[0, 0], [255])

    def test_deep_images_are_scaled(self):
        for name, value in (("a.png", np.uint16(51 * 257)), ("a.tif", np.float32(0.2))):
            self.assertAllEqual(
                self.read(Image.fromarray(np.full((2, 2), value)), name)[0, 0], [51] * 3
            )
        with self.assertRaisesRegex(mt.MorphtoolsError, "a.tif: expected values from 0 to 1"):
            self.read(Image.fromarray(np.full((2, 2), np.float32(7))), "a.tif")

    def test_resizes_as_keras_does(self):
        noise = np.random.default_rng(0).integers(256, size=(30, 20, 3), dtype="uint8")
        pixels = self.read(Image.fromarray(noise), "a.png", (7, 9, 3))
        self.assertAllClose(pixels, tf.image.resize(noise, (7, 9)))

    @parameterized.product(channels=(1, 3, 4), rescale=(1, 0.5))
    def test_a_batch_of_jpegs_and_other_files_is_what_pillow_shows(self, channels, rescale):
        rng, folder = np.random.default_rng(0), pathlib.Path(self.create_tempdir())
        turned = Image.Exif()
        turned[ExifTags.Base.Orientation] = 6
        kinds = [
            ("a.png", "RGB", {}),
            ("b.jpg", "RGB", {}),
            ("c.jpg", "RGB", {"exif": turned}),
            ("d.jpg", "L", {}),
            ("e.jpg", "CMYK", {}),
            (os.fsdecode(b"caf\xe9.jpg"), "RGB", {"progressive": True, "subsampling": 0}),
        ]
        paths, expected = [str(folder / name) for name, _, _ in kinds], []
        for path, (_, mode, options) in zip(paths, kinds, strict=True):
            noise = rng.integers(256, size=(*rng.integers(9, 40, 2), 3), dtype="uint8")
            Image.fromarray(noise).convert(mode).save(path, **options)
            with Image.open(path) as saved:
                shown = ImageOps.exif_transpose(saved).convert(
                    {1: "L", 3: "RGB", 4: "RGBA"}[channels]
                )
            expected.append(rescale * tf.image.resize(np.atleast_3d(shown), (11, 13)))
        found = image_decoding.images(paths, (11, 13, channels), rescale)
        self.assertAllClose(found[:], np.stack(expected), atol=1e-3)
        self.assertAllClose(found[3:4], np.stack(expected[3:4]), atol=1e-3)

    def test_resuming_decodes_nothing_that_it_skips(self):
        path = os.path.join(self.create_tempdir(), "a.png")
        Image.fromarray(PICTURE).save(path)
        parts = image_decoding.images([path] * 1001, (4, 4, 3)), Rows(np.arange(1001))
        training = data.for_training(Reader(parts), 8, None)
        self.assertEqual(training.steps_per_epoch, 126)
        with mock.patch.object(image_decoding, "_decode", wraps=image_decoding._decode) as decode:
            data.first_element(training.batches(0, 370), "train")
        self.assertBetween(decode.call_count, 8, 8 * (4 + os.cpu_count()))


class LayoutTest(parameterized.TestCase):
    def tree(self, *folders):
        root = pathlib.Path(self.create_tempdir())
        for folder in folders:
            (root / folder).mkdir(parents=True)
            (root / folder / "0.png").touch()
        return root

    def find(self, root):
        train, held_out, notes = image_folders.by_class(listing.read_tree(root), 2)
        folders = [
            [os.path.relpath(os.path.dirname(path), root) for path in each.paths]
            for each in filter(None, (train, held_out))
        ]
        return folders, " ".join(notes)

    @parameterized.parameters(
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("train2017", "val2017"),
        ("trainset", "testset"),
        ("TrainImages", "ValidImages"),
    )
    def test_splits_by_other_names(self, *splits):
        expected = [[f"{split}/cat", f"{split}/dog"] for split in splits]
        folders, notes = self.find(self.tree(*expected[0], *expected[1], "seg_pred"))
        self.assertEqual(folders, expected)
        self.assertRegex(notes, "2 classes: cat, dog.* 1 image in no class.*: seg_pred")

    @parameterized.parameters(
        ("lernen/cat", "lernen/dog", "prüfen/cat", "prüfen/dog"),
        ("a/a/cat", "a/a/dog", "b/b/cat", "b/b/dog"),
        ("train", "test"),
        ("seg_train", "seg_test"),
        ("val/cat", "test/dog"),
    )
    def test_splits_are_never_classes(self, *folders):
        with self.assertRaisesRegex(mt.MorphtoolsError, "not taken for classes"):
            self.find(self.tree(*folders))

    @parameterized.parameters(
        ("car", "train"), ("bullet_train", "test_tube"), ("a/images", "b/images"), ("a/x", "b/y")
    )
    def test_classes_that_resemble_splits(self, *folders):
        self.assertEqual(self.find(self.tree(*folders))[0], [list(folders)])

    def test_links_are_followed_unless_they_lead_back_up(self):
        root = self.tree("cat")
        (root / "dog").symlink_to(self.tree("x") / "x")
        (root / "cat/up").symlink_to("..")
        (root / "cat/here").symlink_to(".")
        (root / "again").symlink_to(root.parent)
        folders, notes = self.find(root)
        self.assertEqual(folders, [["cat", "dog"]])
        self.assertIn("Passed over 3 folders", notes)

    def test_unlabelled_images(self):
        tree = listing.read_tree(root := self.tree("a", "a/b"))
        self.assertEqual(image_folders.images_in(tree), [f"{root}/a/0.png", f"{root}/a/b/0.png"])

    def test_a_bucket_is_listed_by_depth_and_not_by_file(self):
        root, gfile = "ram://listing/images", tf.io.gfile
        paths = [f"{root}/{name}/{index:02}.png" for name in ("cat", "dog") for index in range(20)]
        self.addCleanup(gfile.rmtree, root)
        for path in paths:
            gfile.makedirs(os.path.dirname(path))
            with gfile.GFile(path, "wb") as file:
                Image.fromarray(PICTURE).save(file, "PNG")
        with mock.patch.object(tf.io, "gfile", mock.Mock(wraps=gfile)) as watched:
            train, _, _ = image_folders.by_class(listing.read_tree(root), 2)
            images = image_decoding.images(train.paths, PICTURE.shape)
        self.assertEqual([call[0] for call in watched.method_calls], ["glob"] * 3)
        self.assertEqual(train.paths, paths)
        np.testing.assert_array_equal(images[:], [PICTURE] * 40)


class FolderCommandTest(CommandCase):
    def test_says_what_it_found_and_passed_over(self):
        for split in ("seg_train", "seg_test"):
            self.save_images(f"images/{split}", ("dark", os.fsdecode(b"\xe9clair")))
        Image.new("RGBA", (16, 16), (255, 0, 0, 128)).save(
            self.folder / "images/seg_train/dark/a.webp"
        )
        status, output = self.command(data="images", epochs=1)
        self.assertEqual(status, 0, output)
        self.assertRegex(output, r"41 training .* 40 validation .* classes: dark, \\xe9clair\.")
        self.assertRegex(output, "Passed over 6 files.*notes.txt")

    @parameterized.parameters("train", "val")
    def test_a_cut_short_image_is_named(self, split):
        self.save_images("images/train")
        self.save_images("images/val")
        path = self.folder / f"images/{split}/light/cut.jpg"
        Image.effect_noise((64, 64), 80).save(path)
        path.write_bytes(path.read_bytes()[:1200])
        status, output = self.command(data="images", distill=False)
        self.assertEqual(status, 2)
        self.assertRegex(output.splitlines()[-1], "^morphtools: error: Cannot decode .*cut.jpg: ")


if __name__ == "__main__":
    tf.test.main()
