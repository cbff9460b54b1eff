"""Decodes image files as a viewer shows them."""

import concurrent.futures
import contextlib
import functools
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, ImageOps

from morphtools._util import client, files, size_limits
from morphtools.data import model_inputs
from morphtools.data.arrays import LazyArray
from morphtools.errors import MorphtoolsError, first_line, printable, sentence
from morphtools.keras_compat import keras_hub_layers, layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.readers import plain_jpegs

# Pillow also knows formats that it cannot decode, and EPS, for which it runs Ghostscript.
_WANTED = "JPEG PNG AVIF BMP DIB GIF ICO JPEG2000 PCX PPM PSD QOI SGI SUN TIFF WEBP TGA"
_KNOWN = Image.registered_extensions()
_FORMATS = [name for name in _WANTED.split() if name in _KNOWN.values()]
_SUFFIXES = (".jfi", ".jif", ".mpo", *(key for key, name in _KNOWN.items() if name in _FORMATS))
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BUCKET_READERS = 32
# An image of more pixels is never converted whole.
_LARGE = 2**24

Shape = tuple[int, int, int]


def is_image_name(name: str) -> bool:
    """Returns whether a file's suffix is that of a format which is read."""
    return name.lower().endswith(_SUFFIXES)


def input_shape(model: Model) -> Shape:
    """Returns the height, width and channels of the images that a model takes."""
    if not libraries.is_layer_graph(model):
        raise MorphtoolsError(
            f"Model {model.name!r} does not declare the size of its images. Give data as an .npz "
            "file or as module:function."
        )
    shape: Any = keras_hub_layers.example_shape(model, tuple(model.inputs[0].shape[1:]))
    if len(shape) == 3 and (layer := resizing(model)):
        shape = layer.height, layer.width, shape[2]
    if len(model.inputs) > 1 or len(shape) != 3 or None in shape or shape[2] not in _MODES:
        raise MorphtoolsError(
            "A folder of images needs a model with one input of shape (height, width, 1, 3 or 4), "
            f"found {[each.shape[1:] for each in model.inputs]}. Give data as module:function."
        )
    return shape


def resizing(model: Any) -> Any:
    """Returns the layer by which `predict` brings an image of any size to one size, or None."""
    if model_inputs.preprocessor(model) and libraries.is_layer(own := model.preprocessor):
        layers = libraries.sublayers(own)
    elif libraries.is_layer_graph(model) and None in tuple(model.inputs[0].shape[1:3]):
        layers = [each for each in model.layers if not libraries.is_connected_input(each)][:1]
    else:
        return None
    found = [e for e in layers if layer_kinds.is_a(e, "Resizing") and vars(e).get("height")]
    return found[0] if len(found) == 1 else None


def images(
    paths: Sequence[str], shape: Shape, rescale: float = 1.0, resize: Layer | None = None
) -> LazyArray:
    """Returns the files as an array of pixels, from 0 to 255 times `rescale`, read when indexed.

    Args:
        resize: The model's own layer for that, which may crop, pad or filter. It then changes
            nothing when the model applies it again.
    """
    # In a bucket each look would be a request.
    is_remote = files.is_remote(paths[0])
    plain = set() if is_remote else {path for path in paths if _is_plain_jpeg(path, shape[2])}
    plain = set() if resize else plain

    def by_pillow(chosen: np.ndarray) -> np.ndarray:
        batch = np.empty((len(chosen), *shape), np.float32)
        with concurrent.futures.ThreadPoolExecutor(_BUCKET_READERS) as pool:
            contents = (pool.map if is_remote else map)(_content, chosen)
            for row, path, content in zip(batch, chosen, contents, strict=True):
                row[:] = _decode(path, content, shape, resize)
        return np.multiply(batch, rescale, out=batch)

    def read(chosen: np.ndarray) -> np.ndarray:
        is_plain = np.array([path in plain for path in chosen], bool)
        if not is_plain.any():
            return by_pillow(chosen)
        try:
            batch = plain_jpegs.read(chosen[is_plain], shape, rescale)
        except tf.errors.OpError:  # Pillow's error names the broken file.
            return by_pillow(chosen)
        if is_plain.all():
            return batch
        order = np.argsort(~is_plain, kind="stable")
        return np.concatenate([batch, by_pillow(chosen[~is_plain])])[np.argsort(order)]

    digest = functools.partial(_digests, is_remote=is_remote)
    return LazyArray(np.array(paths, object), read, label=f"{shape} times {rescale}", digest=digest)


def _is_plain_jpeg(path: str, channels: int) -> bool:
    """Returns whether the file's pixels are shown as they are stored. Raises if it is no image."""
    with _opened(path) as image:
        is_plain = image.format == "JPEG" and image.mode in ("L", _MODES[channels])
        return is_plain and channels < 4 and not _is_turned(image)


def _is_turned(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) != 1


def _content(path: str) -> bytes:
    with files.reworded(f"Cannot read {printable(path)}"), files.open_to_read(path) as file:
        return file.read()


def _digests(paths: np.ndarray, is_remote: bool) -> np.ndarray:
    """Leaves the folder out, so that data which has moved is still the same."""
    texts = (os.fsencode(os.path.basename(each)) if is_remote else _content(each) for each in paths)
    return np.fromiter(map(zlib.crc32, texts), np.uint32)


@contextlib.contextmanager
def _opened(path: str, content: bytes | None = None) -> Iterator[Image.Image]:
    if content is None and not os.path.isfile(path):
        raise MorphtoolsError(f"{printable(path)} is no file, or a link to none. Remove it.")
    try:
        with Image.open(path if content is None else io.BytesIO(content), "r", _FORMATS) as image:
            pixels = image.width * image.height
            if pixels > size_limits.IMAGE_PIXELS or max(image.size) > size_limits.IMAGE_SIDE:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise MorphtoolsError(
            f"The image {printable(path)} is past the limit of {size_limits.IMAGE_PIXELS:,} "
            f"pixels, and {size_limits.IMAGE_SIDE:,} a side. Scale it down, or remove it."
        ) from error
    except Image.UnidentifiedImageError as error:
        message = f"{printable(path)} is no image, despite its name. Remove it."
        raise MorphtoolsError(message) from error
    except Exception as error:  # Each of Pillow's decoders fails in ways of its own.
        raise MorphtoolsError(
            f"Cannot decode the image {printable(path)}: {sentence(first_line(error))} Replace "
            "or remove it."
        ) from error


def _decode(path: str, content: bytes, shape: Shape, resize: Layer | None) -> np.ndarray:
    with _opened(path, content) as image:
        image.load()
        if _is_turned(image):
            ImageOps.exif_transpose(image, in_place=True)
        if image.width * image.height > _LARGE and not resize:
            return np.stack([_resized_row(image, index, shape) for index in range(shape[0])])
        pixels = _pixels(image, shape[2])
    if not resize:
        return _resized(pixels, shape)
    with client.scope():
        return np.asarray(resize(tf.constant(pixels[None], tf.float32)), np.float32)[0]


def _resized_row(image: Image.Image, index: int, shape: Shape) -> np.ndarray:
    """Returns one row of what `_resized` gives, from the two rows that it lies between."""
    top, share = divmod(max(0, (index + 0.5) * image.height / shape[0] - 0.5), 1)
    pair = image.crop((0, top, image.width, min(top + 2, image.height)))
    rows = _resized(_pixels(pair, shape[2]), (pair.height, *shape[1:]))
    return (1 - share) * rows[0] + share * rows[-1]


def _pixels(image: Image.Image, channels: int) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data and channels < 4:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != _MODES[channels]:
        # Not every mode converts straight to grey.
        image = image.convert("RGB") if image.mode == "LAB" else image
        image = image.convert(_MODES[channels])
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, channels)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip, and turn most of a 16-bit image white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"expected values from 0 to {white}, found {values.min()} to {values.max()}"
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _resized(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Resizes as Keras's loader does, which most models were trained with. Pillow would blur."""
    if pixels.shape == shape:
        return pixels
    with client.scope():
        resized = tf.raw_ops.ResizeBilinear(
            images=tf.constant(pixels[None]), size=shape[:2], half_pixel_centers=True
        )
        return np.asarray(resized)[0]
