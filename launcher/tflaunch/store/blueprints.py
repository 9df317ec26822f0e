"""What a checkpoint says of a model, so that Keras's files can be written from it without the script or TensorFlow."""

from typing import TypedDict

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"  # in a .keras file
# In the folder of a run that only gives an older checkpoint its blueprints: that checkpoint's name, and the result.
TO_CONVERT, CONVERTED = "to-convert", "converted"


class Group(TypedDict):
    """The values of one layer or optimizer in Keras's HDF5 file."""

    path: str
    name: str | None
    values: dict[str, int]  # for each key, the index of one of the checkpoint's arrays


class Blueprint(TypedDict):
    name: str  # the model's own
    package: str  # "keras" or "tf_keras"
    groups: list[Group]
    archive: int | None  # the array that holds a .keras file without its weights
    obstacle: str  # why there is no such archive or, without groups, nothing at all
    custom: list[str]  # the classes and functions in it that are not Keras's
    has_lambda: bool
