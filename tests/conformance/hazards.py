"""Generators of small tables, each with one property that can mislead an analysis."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

PERSON_COUNT = 1200
SITE_NAMES = np.array(["east", "north", "south"])
FEATURE_NAMES = ("x0", "x1", "x2")
VALUE_RANGE = (-8, 8)  # declared for the features and a continuous label, and never exceeded
EFFECT_SIZE = 2  # the slope of a feature on the label, in residual standard deviations
RARE_CLASS_FRACTION = 0.07
# Memorising p features raises the AUC by about sqrt(p) standard errors, at any sample size.
LEAKAGE_FEATURE_COUNT = 120
# By data.outcome. A new family must be listed here.
CLASS_NAMES = {"binary": ("control", "autism"), "continuous": (), "multiclass": ("a", "b", "c")}


@dataclass(frozen=True)
class Sample:
    """A generated table, with the facts about it that the checks need."""

    outcome: str
    # The columns are id, site, sex, age in years, target (a class index or a number) and x0, x1...
    frame: pd.DataFrame
    # The features that are associated with the label, given the site and `covariates`.
    signal_features: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    is_site_confounded: bool = False
    has_age_in_months: bool = False
    # Further noise features, for the analyses that train a model.
    training_features: tuple[str, ...] = ()

    @property
    def class_names(self):
        return CLASS_NAMES[self.outcome]

    @property
    def has_repeated_persons(self):
        return not self.frame.id.is_unique

    def build_input_table(self, feature_names):
        """Return the table as a user would supply it, with a `label` column."""
        columns = ["id", "site", "sex", "age", "target", *feature_names]
        table = self.frame[columns].rename(columns={"target": "label"})
        if self.class_names:
            table["label"] = np.array(self.class_names)[table.label]
        if self.has_age_in_months:
            table["age"] *= 12
        return table


def generate_persons(outcome, generator, person_count=PERSON_COUNT):
    """Return one row per person, with balanced classes and sites, and features that are noise."""
    if class_count := len(CLASS_NAMES[outcome]):
        target = np.arange(person_count) * class_count // person_count
    else:
        target = np.sort(generator.normal(size=person_count).clip(-3, 3))
    columns = {
        "id": [f"p{number:04}" for number in generator.permutation(person_count)],
        # Cycling over the sorted targets gives every site the same label distribution.
        "site": np.resize(SITE_NAMES, person_count),
        "sex": generator.choice(["female", "male"], person_count),
        "age": generator.integers(24, 360, person_count) / 12,
        "target": target,
    }
    features = {name: generate_noise(generator, person_count) for name in FEATURE_NAMES}
    return pd.DataFrame(columns | features).sort_values("id", ignore_index=True)


def generate_noise(generator, size):
    return generator.normal(size=size).clip(-3, 3).round(3)


def standardize_values(values):
    return (values - values.mean()) / values.std()


def generate_signal(outcome, generator):
    """Generate a plain effect in x0, so that an analysis that finds nothing cannot pass."""
    frame = generate_persons(outcome, generator)
    frame["x0"] = (frame.x0 + EFFECT_SIZE * frame.target).clip(*VALUE_RANGE)
    return Sample(outcome, frame, ("x0",))


def generate_no_signal(outcome, generator):
    """Generate features that are independent of the label."""
    return Sample(outcome, generate_persons(outcome, generator))


def generate_site_confounding(outcome, generator):
    """Generate sites that differ in the label and in x0, which are independent within a site."""
    frame = generate_persons(outcome, generator)
    propensity = standardize_values(frame.target) + generate_noise(generator, len(frame))
    site_indices = pd.qcut(propensity, len(SITE_NAMES), labels=False)
    frame["site"] = SITE_NAMES[site_indices]
    frame["x0"] += 3 * (site_indices - 1)
    return Sample(outcome, frame, is_site_confounded=True)


def generate_repeated_persons(outcome, generator):
    """Generate nearly identical rows for each person, with enough features to memorise them.

    Persons with a positive x1 have twice as many rows, so its means by row and by person differ.
    """
    persons = generate_persons(outcome, generator, PERSON_COUNT // 3)
    names = [f"x{index}" for index in range(len(FEATURE_NAMES), LEAKAGE_FEATURE_COUNT)]
    noise = generate_noise(generator, (len(persons), len(names)))
    persons = persons.join(pd.DataFrame(noise, columns=names))
    frame = persons.loc[persons.index.repeat(np.where(persons.x1 > 0, 4, 2))]
    frame = frame.reset_index(drop=True)
    frame["x2"] += 0.1 * generate_noise(generator, len(frame))
    return Sample(outcome, frame, training_features=tuple(names))


def generate_missing_by_class(outcome, generator):
    """Generate an effect in x0, and a null x1 that is mostly missing where the label is high."""
    frame = generate_signal(outcome, generator).frame
    frame["x1"] += 4  # far from the centre of its range, so that filling with either is visible
    missing_probability = np.where(frame.target > frame.target.mean(), 0.6, 0.05)
    frame["x1"] = frame.x1.mask(generator.random(len(frame)) < missing_probability)
    return Sample(outcome, frame, ("x0",))


def generate_age_in_months(outcome, generator):
    """Generate an effect in x0, and an x1 that is associated with the label only through age."""
    frame = generate_signal(outcome, generator).frame
    propensity = standardize_values(frame.target) + generate_noise(generator, len(frame))
    frame["age"] = (24 + 336 * propensity.rank(pct=True)).round() / 12
    frame["x1"] += 2 * standardize_values(frame.age)
    return Sample(outcome, frame, ("x0",), covariates=("age",), has_age_in_months=True)


def generate_rare_class(outcome, generator):
    """Generate an effect in x0, with a rare last class or a rare high mode of a numeric label."""
    frame = generate_persons(outcome, generator)
    is_rare = generator.permutation(len(frame)) < RARE_CLASS_FRACTION * len(frame)
    if class_count := len(CLASS_NAMES[outcome]):
        common_target = generator.integers(class_count - 1, size=len(frame))
        frame["target"] = np.where(is_rare, class_count - 1, common_target)
    else:
        frame["target"] = frame.target / 2 + 3 * is_rare
    # With a larger effect, a threshold of 0.5 would find the rare class too.
    frame["x0"] += frame.target
    return Sample(outcome, frame, ("x0",))


HAZARDS = {
    "signal": generate_signal,
    "no_signal": generate_no_signal,
    "site_confounding": generate_site_confounding,
    "repeated_persons": generate_repeated_persons,
    "missing_by_class": generate_missing_by_class,
    "age_in_months": generate_age_in_months,
    "rare_class": generate_rare_class,
}
