"""Time fedasd's internals: `python -m experiments.benchmarks.probes NAME ARGUMENT...`."""

import json
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fedasd
from fedasd import models
from fedasd.analyses.prediction.arm_data import get_site_data
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.analyses.prediction.candidates import TrainingJob, build_candidates
from fedasd.analyses.prediction.cross_validation import train_folds
from fedasd.analyses.prediction.queries.update import Update
from fedasd.data import folds
from fedasd.data.diagnostics import ExclusionReason
from fedasd.data.faces import face_cache, photo
from fedasd.engines import ray
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.evaluation.score_store import create_empty_scores
from fedasd.federation import wire
from fedasd.federation.site import Site
from fedasd.models.batch import FINAL_FOLD
from fedasd.models.resources import use_single_thread
from fedasd.runs import inputs
from fedasd.runs.checkpoints import BufferedStore
from fedasd.runs.point import open_session, run_study
from fedasd.runs.progress import Progress
from fedasd.runs.simulation import Simulation
from fedasd.runs.simulator import build_client_specs
from fedasd.storage import DirectoryStore, NullStore


def build_training_job(connection, checkpoints):
    federation, layout = connection.federation, connection.layout
    session, _ = open_session(federation.study, connection, checkpoints)
    feature_mask = np.ones(layout.width, bool)
    return TrainingJob(
        session,
        federation.study,
        FEDERATED,
        layout,
        feature_mask,
        federation.site_names,
        checkpoints,
    )


def time_rounds(task_json, engine_name, fold_count="1"):
    """Time a round per model, for the first `fold_count` folds, or with "0" for all of them.

    The peers train the first fold's model alone. Neither side refits on all rows.
    """
    study_inputs, timestamps = inputs.load_inputs(*json.loads(task_json)), []
    study = study_inputs.sweep.points[0]
    fold_count = int(fold_count) or study.evaluation.folds
    engine_context = (
        ray.start_ray_engine() if engine_name == "ray" else nullcontext(EmbeddedEngine())
    )
    with engine_context as engine, TemporaryDirectory() as temporary_directory:
        connection = Simulation(study_inputs).simulator.connect_clients(study, {}, engine)
        job = build_training_job(
            connection, BufferedStore(DirectoryStore(Path(temporary_directory)))
        )
        connection.federation.on_exchange = lambda query: timestamps.append(time.perf_counter())
        (training_result,) = train_folds(job, np.arange(fold_count))
        timestamps.append(time.perf_counter())
    pooled_site = connection.pooled_site
    scores, is_tested = create_empty_scores(pooled_site), pooled_site.folds.outer == 0
    site_data = get_site_data(pooled_site, FEDERATED.name, training_result.batch)
    site_data.score_test_rows(training_result.batch, scores)
    is_correct = (scores[is_tested, 0] >= 0) == pooled_site.cohort.outcome[is_tested]
    return {"round": np.median(np.diff(timestamps[2:])) / fold_count, "accuracy": is_correct.mean()}


def time_study(name, data, settings):
    """Time a study without its report, excluding imports, data loading and device startup."""
    from fedasd.models import devices

    study_inputs = inputs.load_inputs(name, data, None, json.loads(settings))
    devices.select_device(study_inputs.sweep.points[0].model.device)
    with TemporaryDirectory() as temporary_directory:
        start = time.perf_counter()
        Simulation(study_inputs).run_sweep(
            nullcontext(EmbeddedEngine()), Path(temporary_directory, "run"), False, Progress()
        )
        seconds = time.perf_counter() - start
        run = fedasd.Run(Path(temporary_directory, "run"))
        return {"seconds": seconds, "accuracy": run.results.accuracy[0], "auc": run.results.auc[0]}


def fit_arrays(path, *baselines):
    """Run the exact study from Python, on the arrays of an .npz file."""
    settings = {"training.method": "exact", "evaluation.baselines": list(baselines)}
    with TemporaryDirectory() as temporary_directory:
        data, output_directory = tuple(np.load(path).values()), Path(temporary_directory, "run")
        run = fedasd.run(
            "behavioral", data, clients=3, settings=settings, out=output_directory, report=False
        )
        return {"accuracy": run.record["points"][0]["arms"][FEDERATED.name]["accuracy"][0]}


def time_private_steps(task_json):
    """Return a private study's median step time, and its model's noise-free accuracy."""
    study_inputs, timestamps = inputs.load_inputs(*json.loads(task_json)), []
    study = study_inputs.sweep.points[0]
    connection = Simulation(study_inputs).simulator.connect_clients(study, {}, EmbeddedEngine())
    connection.federation.on_exchange = lambda query: (
        query.wire_name == "ClippedGradient" and timestamps.append(time.perf_counter())
    )
    point, _ = run_study(study, connection, NullStore())
    accuracy = point["arms"]["noise-free"]["accuracy"][0]
    return {"round": np.median(np.diff(timestamps)), "accuracy": accuracy}


def time_masking(task_json):
    """Return a centre's mean reply time for a round of all folds, with and without masking."""
    study_inputs = inputs.load_inputs(*json.loads(task_json))
    study = study_inputs.sweep.points[0].replace_settings(privacy={"masking": True})
    job = build_training_job(
        Simulation(study_inputs).simulator.connect_clients(study, {}, EmbeddedEngine()), NullStore()
    )
    cohort = study_inputs.get_dataset(study).drop_excluded_rows().cohort
    sites = folds.list_present_sites(cohort)
    initial_weights = models.build_learner(study, job.layout).create_initial_weights()
    fold_indices = np.append(np.arange(folds.count_folds(study, len(sites))), FINAL_FOLD)
    batch = build_candidates(job, fold_indices, initial_weights).batch
    query = Update(FEDERATED.name, batch, 1, None)
    content = wire.pack_query(
        query, wire.QueryHeader("Update", "run", study.digest, len(job.site_names))
    )
    specs = build_client_specs(Site("all", study, *folds.assign_folds(cohort, study, sites)))
    durations = {"masked": [], "unmasked": []}
    for spec in 2 * specs:
        for kind, client_spec in (("masked", spec), ("unmasked", replace(spec, private_key=b""))):
            client, start = client_spec.build_client(), time.perf_counter()
            client.handle_query(wire.unpack_query(content, client_spec.plan.query_types), content)
            durations[kind].append(time.perf_counter() - start)
    return {kind: np.mean(seconds[len(specs) :]) for kind, seconds in durations.items()}


def count_faces(directory):
    reasons = face_cache.prepare_faces(
        sorted(Path(directory).rglob("*.jpg")), 48, align=True
    ).reasons
    return {
        "face_count": int(
            np.isin(reasons, [ExclusionReason.USED, ExclusionReason.SEVERAL_FACES]).sum()
        )
    }


def time_large_photos(directory):
    """Return the longest extraction time of a photo, excluding the landmark model's loading."""
    paths, durations = sorted(Path(directory).iterdir()), []
    for path in [paths[0], *paths]:
        start = time.perf_counter()
        photo.extract_face(path, 48, True, str(face_cache.find_landmark_model()))
        durations.append(time.perf_counter() - start)
    return {"round": max(durations[1:])}


PROBES = {
    "rounds": time_rounds,
    "study": time_study,
    "arrays": fit_arrays,
    "private_steps": time_private_steps,
    "masking": time_masking,
    "faces": count_faces,
    "large_photos": time_large_photos,
}

if __name__ == "__main__":
    with use_single_thread():
        print("RESULT", json.dumps(PROBES[sys.argv[1]](*sys.argv[2:])))
