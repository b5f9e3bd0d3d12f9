"""Run nested cross-validation of logistic regression, then refit. Arguments: FILE.npz N_JOBS."""

import json
import sys

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

features, labels = np.load(sys.argv[1]).values()
grid = {"C": [1 / penalty for penalty in (1, 5, 25, 125)]}
search = GridSearchCV(LogisticRegression(), grid, cv=3, scoring="neg_log_loss")
model = make_pipeline(StandardScaler(), search)
outer_folds = StratifiedKFold(10, shuffle=True, random_state=0)
scores = cross_val_score(
    model, features, labels, cv=outer_folds, scoring="accuracy", n_jobs=int(sys.argv[2])
)
model.fit(features, labels)
print("RESULT", json.dumps({"accuracy": scores.mean()}))
