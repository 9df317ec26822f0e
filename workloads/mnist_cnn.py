"""Classify MNIST's digits with a small convolutional network, fed by a tf.data pipeline."""

import common
import mnist_data


def main() -> None:
    with common.reporting_bad_input():
        args = common.training_options(__doc__, data=mnist_data.DATA, epochs=5, batch_size=128).parse_args()
        train, test = mnist_data.load(args.data)
        output = common.output_folder()

    # Imported late, so that bad input is reported without the seconds that TensorFlow takes to load.
    import keras
    import tensorflow as tf

    def normalise(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(image[..., None], "float32") / 255, label

    keras.utils.set_random_seed(args.seed)
    train_set = tf.data.Dataset.from_tensor_slices(train).map(normalise).cache()
    train_set = train_set.shuffle(len(train_set)).batch(args.batch_size).prefetch(tf.data.AUTOTUNE)
    test_set = tf.data.Dataset.from_tensor_slices(test).batch(args.batch_size).map(normalise)

    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(mnist_data.CLASSES),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.Adam(1e-3), loss=loss, metrics=["accuracy"])
    model.fit(train_set, epochs=args.epochs, shuffle=False, verbose=2)

    scores = model.evaluate(test_set, verbose=0, return_dict=True)
    model.save(output / "mnist_cnn.keras")
    print(f"test_accuracy={scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
