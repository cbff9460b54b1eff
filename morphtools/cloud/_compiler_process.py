"""Runs the TPU compiler, in a process of its own that never imports TensorFlow.

libtpu reads its settings from the environment, can abort, and may already be loaded in another
version. Every private JAX name that morphtools relies on is here.

Each line of standard input is a JSON request, with a `topology`, a `chip_config` and a StableHLO
`module`. Each is answered by a line on standard output.
"""

import functools
import json
import os
import sys
from typing import Any


@functools.cache
def _device(topology: str, chip_config: str) -> Any:
    from jax.experimental import topologies

    options = {"chip_config_name": chip_config} if chip_config else {}
    described = topologies.get_topology_desc(platform="tpu", topology_name=topology, **options)
    return described.devices[0]


def _compile(topology: str, chip_config: str, module: str) -> dict[str, Any]:
    import jax
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir

    device = _device(topology, chip_config)
    devices, options = xla_client.DeviceList((device,)), xla_client.CompileOptions()
    with mlir.make_ir_context():
        try:
            executable = device.client.compile(ir.Module.parse(module), devices, options)
        except (jax.errors.JaxRuntimeError, ir.MLIRError) as error:
            return {"error": str(error)}
    memory = executable.get_compiled_memory_stats()
    parts = ("argument", "output", "temp", "generated_code")
    used = sum(getattr(memory, f"{part}_size_in_bytes") for part in parts)
    hlo = executable.hlo_modules()[0].to_string()
    return {"hlo": hlo, "bytes": used - memory.alias_size_in_bytes}


def main() -> None:
    """Answers requests until standard input ends."""
    # Without the first, libtpu asks a cloud metadata host what machine this is.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    # Whatever the libraries print must not get among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        print(json.dumps(_compile(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
