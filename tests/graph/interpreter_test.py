import tensorflow as tf
from absl.testing import parameterized

from morphtools.frontend import keras_adapter
from morphtools.graph.interpreter import Interpreter
from tests import catalogue, kit


def traced(name):
    model = catalogue.build(name)
    graph, x = keras_adapter.trace(model), tf.constant(kit.inputs_for(model, 1))
    return model, graph, x, [graph.tensors[each] for each in graph.ends[1]]


class InterpreterTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters("residual", "grouped", "channels_first", "recurrent", "transformer")
    def test_stages_give_the_models_outputs_and_leave_nothing_behind(self, name):
        model, graph, x, outputs = traced(name)
        interpreter = Interpreter(graph)
        inner = [graph.tensors[call.outputs[0]] for call in graph.calls if call.parent is None]
        state = interpreter.start([x])
        for stage in interpreter.stages([*([each] for each in inner), outputs]):
            found = stage.bind()(state)
        self.assertAllClose(found, tf.nest.flatten(model(x)), atol=1e-5)
        self.assertEmpty(state)

    def test_a_replaced_weight_counts_for_that_stage_alone(self):
        model, graph, x, outputs = traced("chain")
        gamma, interpreter = model.get_layer("b_bn").gamma, Interpreter(graph)
        (stage,) = interpreter.stages([outputs])
        reads = [
            n.op.outputs[0] for n in graph.nodes if n.weight and n.weight.variable is gamma.value
        ]
        before, plain = model(x), stage.bind()
        replaced = stage.bind({id(each): -gamma.value for each in reads})
        self.assertAllClose(stage.bind()(interpreter.start([x])), [before], atol=1e-5)
        gamma.assign(-gamma)
        self.assertAllClose(replaced(interpreter.start([x])), [model(x)], atol=1e-5)
        self.assertAllClose(plain(interpreter.start([x])), [before], atol=1e-5)


if __name__ == "__main__":
    tf.test.main()
