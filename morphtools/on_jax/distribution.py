"""Spreads the run of a config over JAX's devices."""

from collections.abc import Sequence

import keras

from morphtools.cloud.strategy import chosen_devices
from morphtools.errors import MorphtoolsError


def check(tpu: str | None) -> None:
    """Raises for a TPU on another machine."""
    if tpu is not None and tpu.lower() != "local":
        raise MorphtoolsError(
            f"JAX reaches only the devices of its own machine, and not the TPU {tpu!r}. Run the "
            "command on that TPU's VM, with `tpu: local`."
        )


def start(tpu: str | None, devices: Sequence[str] | str | None) -> None:
    """Sets Keras's distribution. What is asked for is never replaced by a CPU."""
    check(tpu)
    present = [each.upper() for each in keras.distribution.list_devices()]
    if tpu is not None and not present[0].startswith("TPU"):
        raise MorphtoolsError(f'JAX finds no TPU, but {", ".join(present)}: pip install "jax[tpu]"')
    chosen = present if devices is None else chosen_devices(devices, present)
    if len(present) > 1:
        own = [each.lower() for each in chosen]
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=own))
