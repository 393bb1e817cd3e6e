"""Refines, on validation, a temperature that a config leaves as None."""

import dataclasses
import functools
import math
from collections.abc import Callable

from torch import Tensor

from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.training.calibration import Calibrator
from hyperrec_kernels.training.loop import train_model

SEARCHED_BUFFERS = "base_temperature", "base_popularity"
_GRID_RATIO = 1.35
_MAX_GRID_STEPS = 4  # on either side of the initial value
# With fewer validation users the metric is mostly noise.
_MIN_USER_COUNT = 200
# On more interactions the search would add minutes.
_MAX_EDGE_COUNT = 10**7


def find_best_factor(measure: Callable[[float], float]) -> float:
    """The factor that maximises `measure`, which should be unimodal.

    It climbs a geometric grid from 1, and interpolates a parabola around the best point.
    """
    measure_index = functools.cache(lambda index: measure(_GRID_RATIO**index))
    index = 0
    while abs(index) < _MAX_GRID_STEPS:
        best_index = max((index, index - 1, index + 1), key=measure_index)
        if best_index == index:
            lower, upper = (measure_index(index) - measure_index(index + n) for n in (-1, 1))
            offset = (lower - upper) / (lower + upper) / 2 if 0 < lower + upper < math.inf else 0
            return _GRID_RATIO ** (index + offset)
        index = best_index
    return _GRID_RATIO**index


def search_temperature(
    model: Model, interactions: Tensor, config: TrainConfig, calibrator: Calibrator, progress: bool
) -> None:
    """Set `model.base_temperature`, if it has one, by trials of one epoch.

    Every trial starts from the model's current state, which is restored afterwards.
    """
    from tqdm import tqdm

    is_automatic = model.config.temperature is None and next(model.parameters(), None) is not None
    is_affordable = len(interactions.values()) <= _MAX_EDGE_COUNT
    if not (is_automatic and is_affordable and len(calibrator.rows) >= _MIN_USER_COUNT):
        return
    initial_state = {name: x.clone() for name, x in model.state_dict().items()}
    trial_config = dataclasses.replace(config, epochs=1)

    def reset_model(factor: float) -> None:
        model.load_state_dict(initial_state)
        model.base_temperature.mul_(factor)

    def run_trial(factor: float) -> float:
        reset_model(factor)
        result = train_model(model, interactions, trial_config, None, None, None, False)
        progress_bar.update()
        return -math.inf if result.divergence else calibrator.calibrate_model(model).metric

    with tqdm(desc="choosing the temperature", unit="trial", disable=not progress) as progress_bar:
        reset_model(find_best_factor(run_trial))
