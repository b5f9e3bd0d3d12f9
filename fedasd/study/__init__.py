"""Study settings, study files and seed derivation."""

from fedasd.study.settings import Augment, CentreMapping, Data, Model, Settings, Training
from fedasd.study.study import Study

__all__ = ["Augment", "CentreMapping", "Data", "Model", "Settings", "Study", "Training"]
