import tensorflow as tf

from tests import properties


class TfKerasTest(properties.Properties):
    __test__ = True
    library = "tf_keras"


if __name__ == "__main__":
    tf.test.main()
