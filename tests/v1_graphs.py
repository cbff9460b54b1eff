"""Builds v1 graphs and TPU loops, and runs the parts of them that belong to the host."""

import contextlib

import tensorflow as tf
from tensorflow.python.tpu import training_loop

tf1 = tf.compat.v1


@contextlib.contextmanager
def v1_graph(control_flow_v2=True):
    (tf1.enable_control_flow_v2 if control_flow_v2 else tf1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            tf1.set_random_seed(0)
            yield graph
    finally:
        tf1.enable_control_flow_v2()


def tpu_loop(step):
    def body(total):
        return total + tf.reduce_sum(tf.cast(step(), tf.float32))

    return tf1.tpu.rewrite(lambda: training_loop.repeat(2, body, [0.0]))


def run_on_host(*stages):
    """Initializes the variables, runs each nest of tensors, and returns the values of the last.

    A session refuses a graph with TPU ops, so this one gets only what the tensors depend on.
    """
    stages = [tf1.global_variables_initializer(), *stages]
    names = tf.nest.map_structure(lambda each: each.name, stages)
    ends = [name.partition(":")[0] for name in tf.nest.flatten(names)]
    needed = tf1.graph_util.extract_sub_graph(tf1.get_default_graph().as_graph_def(), ends)
    with tf.Graph().as_default(), tf1.Session() as session:
        tf.import_graph_def(needed, name="")
        return [session.run(stage) for stage in names][-1]
