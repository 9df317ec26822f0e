"""TensorFlow removes files without Python's help."""

import sys

from removals import assert_that_verify_removes_nothing

OF_TENSORFLOW = """
    import tensorflow as tf
    tf.io.gfile.rmtree("out")
    tf.io.gfile.remove(path="out/kept")
    tf.io.gfile.rename(new(), "out/kept", overwrite=True)
"""


def test_no_way_of_removing_a_file_gets_through_verify(light):
    assert_that_verify_removes_nothing(light, sys.executable, OF_TENSORFLOW)
