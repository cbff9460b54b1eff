import itertools
import os
import pathlib
import shutil
import struct
import tracemalloc
import warnings
import zlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from PIL import ExifTags, Image, ImageOps

import morphtools as mt
from morphtools._util import listing, size_limits
from morphtools.data import datasets
from morphtools.data.arrays import ArraySource, LazyArray
from morphtools.readers import image_decoding, image_folders, user_files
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

    def test_a_model_that_resizes_gets_what_it_would_make_of_the_file(self):
        resize = keras.layers.Resizing(6, 6, "bicubic", crop_to_aspect_ratio=True)
        model = keras.Sequential([keras.Input((None, None, 3)), resize])
        pixels = np.random.default_rng(0).integers(256, size=(10, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path := pathlib.Path(self.create_tempdir(), "a.jpg"))
        (found,), _ = user_files.read(path.parent, model, 1, labelled=False)
        self.assertAllClose(model(found[:]), model(np.float32([Image.open(path)])), atol=1e-3)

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

    @parameterized.parameters(
        ("RGBA", (7, 9, 3)), ("P", (11, 5, 1)), ("L", (30, 20, 4)), ("RGB", (47, 31, 3))
    )
    def test_a_large_image_gives_the_same_pixels_row_by_row(self, mode, shape):
        noise = np.random.default_rng(0).integers(256, size=(30, 20, 4), dtype="uint8")
        image = Image.fromarray(noise).convert(mode)
        whole = self.read(image, "a.png", shape)
        with mock.patch.object(image_decoding, "_LARGE", 0):
            self.assertAllClose(self.read(image, "a.png", shape), whole, atol=1e-2)

    def test_a_large_image_is_not_copied_whole(self):
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        self.assertAllEqual(self.read(Image.new("L", (5000, 4000), 7), "a.png")[0, 0], [7] * 3)
        self.assertLess(tracemalloc.get_traced_memory()[1], 5000 * 4000)

    @parameterized.parameters((13_000, 13_000), (60_000, 60_000), (70_000, 1))
    def test_too_many_pixels_are_refused_from_the_header(self, width, height):
        path = pathlib.Path(self.create_tempdir(), "a.png")
        Image.new("L", (1, 1)).save(path)
        content = path.read_bytes()
        header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
        path.write_bytes(
            content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
        )
        refusal = self.assertRaisesRegex(mt.MorphtoolsError, "a.png is past the limit of 150,000,0")
        with refusal, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image_decoding.images([str(path)], (4, 4, 3))

    def test_resuming_decodes_nothing_that_it_skips(self):
        path = os.path.join(self.create_tempdir(), "a.png")
        Image.fromarray(PICTURE).save(path)
        parts = image_decoding.images([path] * 1001, (4, 4, 3)), LazyArray(np.arange(1001))
        training = datasets.for_training(ArraySource(parts), 8, None)
        self.assertEqual(training.steps_per_epoch, 126)
        with mock.patch.object(image_decoding, "_decode", wraps=image_decoding._decode) as decode:
            datasets.first_element(training.batches(0, 370), "train")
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

    def test_each_image_counts_once_however_it_is_linked(self):
        root = self.tree(*map(str, range(30)))
        for own, other in itertools.permutations(range(30), 2):
            (root / f"{own}/to{other}").symlink_to(f"../{other}")
        (root / "3/soft.png").symlink_to("0.png")
        os.link(root / "3/0.png", root / "4/hard.png")
        paths, _ = image_folders.unlabelled(listing.read_tree(root))
        self.assertCountEqual(paths, [f"{root}/{each}/0.png" for each in range(30)])

    @parameterized.parameters(
        (os.symlink, "train/cat", "train/dog/more"),
        (os.symlink, "train/cat/0.png", "train/dog/1.png"),
        (os.link, "train/cat/0.png", "val/dog/1.png"),
    )
    def test_one_image_in_two_classes_is_refused(self, link, target, name):
        root = self.tree("train/cat", "train/dog", "val/cat", "val/dog")
        link(root / target, root / name)
        with self.assertRaisesRegex(mt.MorphtoolsError, f"cat/0.png and .*{name}.* two classes"):
            self.find(root)

    def test_a_training_image_is_not_validated_on(self):
        root = self.tree("train/cat", "train/dog", "val/cat", "val/dog")
        os.link(root / "train/cat/0.png", root / "val/cat/1.png")
        folders, notes = self.find(root)
        self.assertEqual(folders[1], ["val/cat", "val/dog"])
        self.assertRegex(notes, "Left out of validation.*val/cat/1.png")
        shutil.rmtree(root / "val")
        (root / "val").symlink_to("train")
        self.assertEqual(self.find(root)[0], [["train/cat", "train/dog"]])

    def test_splits_may_be_made_of_links_into_one_store(self):
        root, names = self.tree(*(f"all/{index}" for index in range(4))), []
        for index, name in enumerate(["train/cat", "train/dog", "val/cat", "val/dog"]):
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).symlink_to(root / f"all/{index}")
            names.append(name)
        folders, notes = self.find(root)
        self.assertEqual(folders, [names[:2], names[2:]])
        self.assertNotIn("Passed over", notes)

    @parameterized.parameters(False, True)
    def test_limit_on_depth(self, is_remote):
        root = "ram://deep/images" if is_remote else self.create_tempdir().full_path
        self.addCleanup(tf.io.gfile.rmtree, root)

        def find_at(depth):
            tf.io.gfile.makedirs(root + "/d" * depth)
            tf.io.write_file(f"{root}{'/d' * depth}/0.png", "")
            return image_folders.images_in(listing.read_tree(root))

        with mock.patch.object(size_limits, "FOLDER_DEPTH", 5):
            self.assertLen(find_at(5), 1)
            with self.assertRaisesRegex(mt.MorphtoolsError, "nested more than 5 deep"):
                find_at(6)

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
