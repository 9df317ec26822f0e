"""Turn class folders of photos into the TFRecord shards that flowers.py reads.

SOURCE holds train/ and val/, each with one folder for each class, and perhaps test/, whose photos need no class. Without
test/, the photos of val/ stand in. If SOURCE holds the class folders itself, they are split 80:10:10.
"""

import io
import random
from pathlib import Path

import common

SIZE = 192
SHARD_SIZE = 256

Photos = list[tuple[Path, int | str]]  # with the class, or in the test set the id


def find_photos(source: Path) -> tuple[list[str], dict[str, Photos]]:
    shuffle = random.Random(0).shuffle  # or a shard would hold one class
    if (source / "train").is_dir():
        names, train = common.class_folders(source / "train")
        val = common.class_folders(source / "val", names)[1]
        root = source / ("test" if (source / "test").is_dir() else "val")
        test = common.images_in(root)
        shuffle(train)
    else:
        names, photos = common.class_folders(root := source)
        shuffle(photos)
        tenth = len(photos) // 10
        train, val, test = photos[2 * tenth :], photos[:tenth], [path for path, _ in photos[tenth : 2 * tenth]]
    if not test:
        raise ValueError(f"{root}: too few photos for a test set")
    ids = [(path, path.relative_to(root).as_posix()) for path in test]
    return names, {"train": train, "val": val, "test": ids}


def square_jpeg(path: Path) -> bytes:
    from PIL import ImageOps

    ImageOps.fit(common.open_image(path), (SIZE, SIZE)).save(buffer := io.BytesIO(), "JPEG", quality=95)
    return buffer.getvalue()


def write_shards(source: Path, target: Path, shard_size: int = SHARD_SIZE) -> None:
    names, splits = find_photos(source)
    import tensorflow as tf

    for split, photos in splits.items():
        (target / split).mkdir(parents=True, exist_ok=True)
        for start in range(0, len(photos), shard_size):
            with tf.io.TFRecordWriter(str(target / split / f"{start // shard_size:05}.tfrec")) as writer:
                for path, value in photos[start : start + shard_size]:
                    example = tf.train.Example()
                    example.features.feature["image"].bytes_list.value.append(square_jpeg(path))
                    if isinstance(value, str):
                        example.features.feature["id"].bytes_list.value.append(value.encode(errors="replace"))
                    else:
                        example.features.feature["class"].int64_list.value.append(value)
                    writer.write(example.SerializeToString())
        print(f"{split}: {len(photos)} photos")
    (target / "classes.txt").write_text("\n".join(names) + "\n", encoding="utf-8", errors="replace")


def main() -> None:
    parser = common.Parser(description=__doc__)
    parser.add_argument("source", metavar="SOURCE", type=Path, help="the folder of photos")
    parser.add_argument("target", metavar="TARGET", type=Path, help="a new folder for the shards")
    parser.add_argument("--shard-size", type=common.whole_number(1), default=SHARD_SIZE, help="default: %(default)s")
    args = parser.parse_args()
    with common.reporting_bad_input():
        if any(args.target.glob("*/*.tfrec")):
            raise ValueError(f"{args.target} already holds shards, which would mix with the new ones. Remove it first.")
        write_shards(args.source, args.target, args.shard_size)


if __name__ == "__main__":
    main()
