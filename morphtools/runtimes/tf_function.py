"""TensorFlow itself: a `tf.function` on the default device, with or without XLA."""

import time
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from morphtools.errors import cause_of
from morphtools.options import Options
from morphtools.runtimes.program import Program, Unsupported, example


class TfFunction:
    """A `Runtime`."""

    def __init__(self, options: Options) -> None:
        self._xla, gpus = options.xla, tf.config.get_visible_devices("GPU")
        self._is_asynchronous = bool(gpus)
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        device = details.get("device_name", "the GPU" if gpus else "the CPU")
        self.description = f"TensorFlow{' with XLA' * options.xla} on {device}"
        threading = tf.config.threading
        threads = (
            threading.get_intra_op_parallelism_threads(),
            threading.get_inter_op_parallelism_threads(),
        )
        self.versions: Mapping[str, str] = {"tensorflow": tf.__version__, "threads": str(threads)}
        self.clock: Callable[[], float] = time.perf_counter

    def prepare(self, program: Program) -> Callable[[], object]:
        function = program.trace(self._xla)

        def run() -> None:
            function(*inputs)
            if self._is_asynchronous:
                tf.test.experimental.sync_devices()

        try:
            inputs = [
                tf.identity(example(spec.shape, np.dtype(spec.dtype.as_numpy_dtype)))
                for spec in program.specs
            ]
            run()
            run()
        except tf.errors.OpError as error:
            types = {op.type for op in function.graph.get_operations()}
            ops = [
                each for each in sorted(types) if f"No registered '{each}' OpKernel" in str(error)
            ]
            raise Unsupported("it has no such kernel" if ops else cause_of(error), ops) from error
        return run
