"""Cross-validate a pooled model on ABIDE's files, following nilearn's connectivity examples."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score

directory = Path(sys.argv[1])
table = pd.read_csv(next(directory.rglob("Phenotypic*.csv"))).set_index("SUB_ID")
paths = sorted(directory.rglob("*_rois_aal.1D"))
labels = table.DX_GROUP[[int(path.name.split("_")[-3]) for path in paths]] == 1
measure = ConnectivityMeasure(kind="correlation", vectorize=True, discard_diagonal=True)
features = measure.fit_transform([np.loadtxt(path) for path in paths])
scores = cross_val_score(
    LogisticRegression(C=0.01),
    features,
    labels,
    cv=StratifiedKFold(10, shuffle=True, random_state=0),
)
print("RESULT", json.dumps({"accuracy": scores.mean()}))
