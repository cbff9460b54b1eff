import tensorflow as tf

from morphtools.channels import rules
from morphtools.frontend import dispatch
from tests import catalogue, kit, properties
from tests.frontend import graph_kinds

BUILT_IN_RULES = set(rules.RULES)  # Before any test registers its own.


class Keras3Test(properties.Properties):
    __test__ = True
    library = "keras"


class CoverageTest(tf.test.TestCase):
    def test_every_rule_has_a_model(self):
        models = [build() for build in graph_kinds.GRAPH_ONLY_MODELS.values()]
        models.append(graph_kinds.mixing_of_columns())
        models += [catalogue.build(name) for name in catalogue.MODELS]
        with kit.using("tf_keras"):
            models.append(catalogue.transformer())
        seen = {node.type for model in models for node in dispatch.flatten(model).nodes}
        self.assertEmpty(BUILT_IN_RULES - seen)


if __name__ == "__main__":
    tf.test.main()
