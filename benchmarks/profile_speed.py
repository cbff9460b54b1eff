"""Times `profile`, and checks its counts in every format. Run it with `make bench`."""

import tempfile

import keras
import tensorflow as tf

import morphtools as mt
from benchmarks.timing import medians
from tests import formats, kit

MACS = {"VGG19": 19_632_062_464, "ResNet50": 3_857_973_248, "MobileNetV2": 300_774_272}


def main() -> None:
    model = keras.applications.ResNet50(weights=None)

    def trace() -> None:
        function = tf.function(lambda x: model(x), autograph=False)
        function.get_concrete_function(tf.TensorSpec((1, 224, 224, 3)))

    tracing, profiling = medians(trace, lambda: mt.profile(model), rounds=9)
    print(f"Profiling {profiling:.2f} s / tracing {tracing:.2f} s = {profiling / tracing:.2f}")

    for name, macs in MACS.items():
        for library, kind in formats.FORMATS:
            with kit.using(library) as module, tempfile.TemporaryDirectory() as folder:
                live = getattr(module.applications, name)(weights=None)
                loaded = mt.load(formats.write(live, kind, folder))
                assert mt.profile(live).macs == mt.profile(loaded).macs == macs, (library, kind)
        print(f"{name}: {macs:,} MACs, live and from {len(formats.FORMATS)} formats")


if __name__ == "__main__":
    main()
