"""Data files for the test centres a, b and c."""

from fedasd.data import generated

CENTRE_NAMES = ("a", "b", "c")


def split_table(frame, directory):
    """Write every third row of `frame` to one CSV file per centre, and return the paths."""
    paths = {name: directory / f"{name}.csv" for name in CENTRE_NAMES}
    for index, path in enumerate(paths.values()):
        frame[index :: len(paths)].to_csv(path, index=False)
    return paths


def generate_centre_data(study, directory, person_count, centre_names=CENTRE_NAMES):
    """Generate each centre's data for the built-in `study`, and return the paths."""
    paths = {}
    for name in centre_names:
        data_directory = directory / f"data-{name}"
        generated.write_datasets(data_directory, name, person_count=person_count, site_count=1)
        paths[name] = data_directory / generated.DATA_PATHS[study]
    return paths


def delete_last_row(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
