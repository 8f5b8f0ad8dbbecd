"""Selects the trainer for a recipe."""

from emocnn.training.baselines import BaselineTrainer
from emocnn.training.dataset import Dataset
from emocnn.training.gradient_descent import GradientDescentTrainer
from emocnn.training.trainer import Trainer, TrainingJob


def create_trainer(dataset: Dataset, job: TrainingJob) -> Trainer:
    return (BaselineTrainer if job.recipe.solver else GradientDescentTrainer)(dataset, job)
