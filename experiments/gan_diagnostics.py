"""GAN diagnostics that no study setting provides. `measure_leakage` leaks test rows on purpose."""

import json

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from fedasd.analyses.prediction import pool
from fedasd.cohort import Cohort, concatenate_cohorts
from fedasd.data import folds
from fedasd.data.folds import NEVER_TESTED, Folds
from fedasd.federation.site import Site
from fedasd.models.batched.chunks import split_into_chunks
from fedasd.models.devices import select_device
from fedasd.models.gan.generation import GanRequest, PcaCompression, generate_rows, stack_requests
from fedasd.models.gan.training import AutoencoderStage, GanTrainer
from fedasd.report.style import open_figure
from fedasd.runs import inputs


def load_cohort(study_path, data_directory, settings):
    """Return the five-fold study, the pooled cohort and its folds."""
    overrides = {"augment.samples": 2000, "evaluation.scheme": "kfold", "evaluation.folds": 5}
    study_inputs = inputs.load_inputs(study_path, data_directory, 1, settings | overrides)
    study = study_inputs.sweep.points[0].replace_settings(evaluation={"baselines": ["pooled"]})
    cohort = study_inputs.get_dataset(study).drop_excluded_rows().cohort
    return study, *folds.assign_folds(cohort, study, folds.list_present_sites(cohort))


def evaluate_pooled_model(study, cohort, outer_folds, inner_folds):
    """Return the test row count, accuracy and AUC of cross-validation on `cohort`."""
    site = Site("pooled", study, cohort, Folds(outer_folds, np.resize(inner_folds, len(cohort))))
    is_tested = outer_folds != NEVER_TESTED
    labels, logits = cohort.outcome[is_tested], pool(site)["pooled"][is_tested, 0]
    accuracy = np.mean((logits >= 0) == labels)
    return {"n": len(labels), "accuracy": accuracy, "auc": roc_auc_score(labels, logits)}


def generate_cohort(study, cohort):
    """Fit a GAN on every row of `cohort`, and return its generated rows."""
    mean, standard_deviation = cohort.features.mean(axis=0), cohort.features.std(axis=0)
    standardised = (cohort.features - mean) / standard_deviation
    labels = cohort.outcome.astype(int)
    request = GanRequest(standardised, labels, study.augment.samples, study.seed)
    (generated,) = generate_rows(study, [request])
    features = generated.rows * standard_deviation + mean
    return Cohort.from_outcome(generated.labels).with_block(cohort.layout, features)


def measure_leakage(study_path, data_directory, settings, output_path):
    """Write the metrics of GANs fitted before and after the split. The former are invalid."""
    study, cohort, real_folds = load_cohort(study_path, data_directory, settings)
    metrics = evaluate_pooled_model(study, cohort, real_folds.outer, real_folds.inner)
    results = [{"run": "GAN fitted inside each training fold (correct)", **metrics}]

    generated_cohort = generate_cohort(study, cohort)
    combined_cohort = concatenate_cohorts([cohort, generated_cohort])
    study = study.replace_settings(augment={"samples": 0})
    for description, generated_folds in (
        ("real people tested", np.full(len(generated_cohort), NEVER_TESTED)),
        ("its rows tested too", np.arange(len(generated_cohort)) % study.evaluation.folds),
    ):
        outer_folds = np.append(real_folds.outer, generated_folds)
        metrics = evaluate_pooled_model(study, combined_cohort, outer_folds, real_folds.inner)
        results.append({"run": f"GAN fitted on everyone; {description} (leaks)", **metrics})
    output_path.write_text(json.dumps(results))


def train_autoencoder(study, request):
    """Run the first stage alone on the raw features. Return the trainer and each step's loss."""
    device, width = select_device(study.model.device), request.rows.shape[1]
    compression = PcaCompression(request.rows, width)
    gan_data, schedule = stack_requests([request], [compression], study.augment.epochs, device)
    trainer = GanTrainer(study.augment, width, device)
    (chunk,) = split_into_chunks(schedule, trainer.get_slots)
    stage = AutoencoderStage(chunk.slots, study.augment.rate)
    weights = trainer.initialize_weights(chunk, gan_data)
    stage.start_stage(weights, None)
    losses = [loss.item() / chunk.slots.count for _, loss in stage.run_steps(chunk, gan_data)]
    chunk.slots.read_weights(slice(None), out=weights)
    trainer.module.load_weights(weights[0])
    return trainer, losses


def plot_autoencoder(study_path, data_directory, settings, output_path):
    """Plot the autoencoder's loss, and one held-out row against its reconstruction."""
    study, cohort, fold_assignment = load_cohort(study_path, data_directory, settings)
    training_rows = cohort.features[fold_assignment.outer != 0]
    test_rows = cohort.features[fold_assignment.outer == 0]
    mean, standard_deviation = training_rows.mean(axis=0), training_rows.std(axis=0)
    request = GanRequest(
        (training_rows - mean) / standard_deviation, np.zeros(len(training_rows)), 0, study.seed
    )
    trainer, losses = train_autoencoder(study, request)
    test_inputs = torch.tensor((test_rows - mean) / standard_deviation, dtype=torch.float32)
    trainer.module.context.row_mask = None
    with torch.no_grad():
        reconstruction = (
            trainer.gan.autoencoder.eval()(test_inputs.to(trainer.module.device)).cpu().numpy()
        )
    reconstruction = reconstruction * standard_deviation + mean
    with open_figure(output_path, [], width=9, height=3.8) as figure:
        loss_axes, scatter_axes = figure.subplots(1, 2)
        loss_axes.plot(losses, color="#0072B2")
        loss_axes.set(xlabel="Step", ylabel="Training loss (standardised features)", ylim=(0, None))
        scatter_axes.plot(
            test_rows[0], reconstruction[0], ".", markersize=2, color="#0072B2", rasterized=True
        )
        scatter_axes.axline((0, 0), slope=1, color="#999999", linewidth=0.8)
        scatter_axes.set(xlabel="Correlations of a held-out person", ylabel="Reconstructed")
