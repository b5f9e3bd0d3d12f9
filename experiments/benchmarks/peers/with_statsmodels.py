"""Fit `label + age + sex + (1 | site)` to each of ABIDE's 68 thicknesses, in a statsmodels loop."""

import json
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
import statsmodels.formula.api as smf
from scipy import stats

directory = Path(sys.argv[1])
hemispheres = [
    pd.read_csv(path, sep="\t", index_col=0) for path in directory.glob("*thickness.tsv")
]
thickness = pd.concat(hemispheres, axis=1).filter(regex="^(?!.*Mean).*_thickness$")
phenotypes = pd.read_csv(next(directory.glob("Phenotypic*")), index_col="SUB_ID")
table = phenotypes.join(thickness.rename(lambda name: int(name.rpartition("_")[2])), how="inner")
covariates = pd.DataFrame(
    {
        "label": (table.DX_GROUP == 1) * 1,
        "age": table.AGE_AT_SCAN,
        "sex": (table.SEX == 1) * 1,
        "site": table.SITE_ID.str.replace(r"_\d$", "", regex=True),
    }
)
warnings.simplefilter("ignore")  # it warns of the boundary whenever a variance is below 0.01
start, p_values = time.perf_counter(), []
for name in thickness:
    rows = covariates.assign(y=table[name]).dropna()
    p_values.append(smf.mixedlm("y ~ label + age + sex", rows, groups="site").fit().pvalues.label)
seconds = time.perf_counter() - start
discovery_count = int((stats.false_discovery_control(p_values) < 0.05).sum())
print("RESULT", json.dumps({"round": seconds, "discovery_count": discovery_count}))
