import numpy as np
from real_models import differences


def test_smollm2_scores_as_in_transformers():
    assert np.abs(differences("HuggingFaceTB/SmolLM2-135M-Instruct")).max() <= 1e-4
