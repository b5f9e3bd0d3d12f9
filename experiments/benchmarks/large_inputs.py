"""Write inputs of any size, generated or derived from the public data, and return their paths."""

import cv2
import numpy as np

from fedasd.data import generated


def write_questionnaire(harness, row_count):
    path, rng = harness.allocate_path().with_suffix(".csv"), np.random.default_rng(row_count)
    generated.write_table(path, generated.generate_questionnaire(rng, row_count))
    return path


def write_scans(harness, scan_count):
    """Copy ABIDE's scans, omitting a different time point in each copy to make it unique."""
    directory = harness.allocate_path()
    directory.mkdir()
    source_paths = sorted((harness.data_directory / "abide").rglob("*.1D"))
    for index in range(scan_count):
        copy_index, source_index = divmod(index, len(source_paths))
        lines = source_paths[source_index].read_text().splitlines(keepends=True)
        del lines[1 + copy_index]
        (directory / f"sub-{index}.1D").write_text("".join(lines))
    ids = np.arange(scan_count)
    columns = {"id": ids, "site": ids % 17, "class": ids % len(source_paths) % 2}
    generated.write_table(directory / "people.csv", columns)
    return directory


def write_photos(harness, photo_count):
    """Copy the public photos, cropping one more pixel row in each copy to make it unique."""
    directory, source_directory = harness.allocate_path(), harness.data_directory / "faces/smiles"
    source_paths = sorted(source_directory.rglob("*.jpg"), key=lambda path: path.name)
    for index in range(photo_count):
        copy_index, source_index = divmod(index, len(source_paths))
        source_path = source_paths[source_index]
        class_directory = directory / source_path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(class_directory / f"{index}.jpg", cv2.imread(source_path)[copy_index:])
    return directory


def write_large_photos(harness):
    """Write five 12-megapixel photos: two portraits, a small face, a group and a blank image."""
    directory, source_directory = harness.allocate_path(), harness.data_directory / "faces"
    directory.mkdir()
    portrait_paths = sorted((source_directory / "smiles/smiling").iterdir())[:2]
    portraits = [cv2.imread(path) for path in portrait_paths]
    small_face = cv2.copyMakeBorder(portraits[0], 300, 300, 450, 450, cv2.BORDER_REPLICATE)
    group = cv2.imread(min((source_directory / "groups").iterdir()))
    for index, image in enumerate([*portraits, small_face, group, np.full_like(portraits[0], 128)]):
        noise = np.random.default_rng(index).integers(0, 8, (3000, 4000, 3), np.uint8)
        cv2.imwrite(directory / f"{index}.jpg", cv2.add(cv2.resize(image, (4000, 3000)), noise))
    return directory


def write_wide_arrays(harness, row_count, column_count):
    """Write normal features, a hundredth of which predict the label, as an .npz file."""
    rng, path = np.random.default_rng(0), harness.allocate_path().with_suffix(".npz")
    features = rng.standard_normal((row_count, column_count))
    signal = features[:, : column_count // 100].sum(axis=1) / 3
    np.savez(path, features=features, labels=(signal + rng.logistic(size=row_count) > 0) * 1)
    return path
