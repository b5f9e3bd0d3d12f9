"""Estimate each connection's adjusted group difference from ABIDE's files, with nilearn's OLS.

A constant region's connections are set to zero, because one vectorised fit cannot exclude rows.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from nilearn.glm import OLSModel
from scipy import stats

directory, output_path = map(Path, sys.argv[1:])
paths = sorted(directory.rglob("*_rois_aal.1D"))
table = pd.read_csv(next(directory.rglob("Phenotypic*.csv"))).set_index("SUB_ID")
table = table.loc[[int(path.name.split("_")[-3]) for path in paths]]
with np.errstate(all="ignore"):
    matrices = [np.corrcoef(np.loadtxt(path).T) for path in paths]
    upper_indices = np.triu_indices(len(matrices[0]), 1)
    connections = np.nan_to_num(np.arctanh([matrix[upper_indices] for matrix in matrices]))
sites = pd.get_dummies(table.SITE_ID.str.replace(r"_\d$", "", regex=True))
design = np.column_stack(
    [table.DX_GROUP == 1, table[["AGE_AT_SCAN", "SEX", "func_mean_fd"]], sites]
)
fit = OLSModel(design.astype(float)).fit(connections)
t = fit.t(0)
p = 2 * stats.t.sf(np.abs(t), fit.df_residuals)
associations = pd.DataFrame(
    {"estimate": fit.theta[0], "t": t, "p": p, "q": stats.false_discovery_control(p)}
)
associations.to_csv(output_path)
print("RESULT", json.dumps({"discovery_count": int((associations.q < 0.05).sum())}))
