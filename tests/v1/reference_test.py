"""Replays expected.json: costs, terms and alive counts from a channel-by-channel count."""

import importlib
import json
import pathlib

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from morphtools.v1.network_regularizers import cost_calculator, resource_function
from morphtools.v1.tools import structure_exporter
from tests.v1 import slim_models

ENTRIES = json.loads(pathlib.Path(__file__).with_name("expected.json").read_text())

FUNCTIONS = {
    "FLOPs": resource_function.flop_function,
    "ModelSize": resource_function.model_size_function,
    "Activations": resource_function.activation_count_function,
}
# A calculator adds ops for each of a model's, which takes long on the large ones.
MOST_OPS_FOR_A_CALCULATOR = 100


class ReferenceTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters((name, name) for name in {e["model"]: 0 for e in ENTRIES})
    def test_model(self, name):
        with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
            _, output = slim_models.MODELS[name]()
            slim_models.fill_variables(session)
            for entry in (each for each in ENTRIES if each["model"] == name):
                with self.subTest(entry["id"]):
                    self.replay(entry, graph, output, session)

    def replay(self, entry, graph, output, session):
        arguments = dict(entry["kwargs"])
        if "input_boundary" in arguments:
            names = arguments["input_boundary"]
            arguments["input_boundary"] = [graph.get_operation_by_name(name) for name in names]
        module = importlib.import_module(f"morphtools.v1.{entry['module']}")
        regularizer = getattr(module, entry["regularizer"])([output.op], **arguments)
        exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
        term = regularizer.get_regularization_term()
        gradients = []
        if "gamma_gradient_norm" in entry:
            gammas = [v for v in tf.compat.v1.global_variables() if v.op.name.endswith("gamma")]
            gradients = [each for each in tf.gradients(term, gammas) if each is not None]

        pairs = [(regularizer.get_cost(), term)]
        if len(regularizer.op_regularizer_manager.ops) <= MOST_OPS_FOR_A_CALCULATOR:
            function = FUNCTIONS.get(regularizer.cost_name)
            function = function or resource_function.latency_function_factory(
                arguments["hardware"], arguments.get("batch_size", 1)
            )
            by_op = cost_calculator.CostCalculator(regularizer.op_regularizer_manager, function)
            pairs.append((by_op.get_cost(), by_op.get_regularization_term()))

        pairs, alive, gradients = session.run([pairs, exporter.tensors, gradients])

        self.assertAllClose(pairs, [(entry["cost"], entry["term"])] * len(pairs), rtol=2e-5)
        if "alive_counts" in entry:
            exporter.populate_tensor_values(alive)
            self.assertEqual(exporter.get_alive_counts(), entry["alive_counts"])
        if "gamma_gradient_norm" in entry:
            norm = np.linalg.norm(np.concatenate([[0], *gradients]))
            self.assertAllClose(norm, entry["gamma_gradient_norm"], rtol=2e-5)


if __name__ == "__main__":
    tf.test.main()
