"""A run that starts from another run's weights."""

import numpy as np
import pytest
from support import SMALL_VIT, fitting, small_config
from support.labels import plan_of

from raytrain_ocr import InputError, Reader
from raytrain_ocr.config import with_values


def test_fine_tuning_adapts_the_position_table_and_lists_what_it_left(tmp_path, lines):
    config = small_config(tmp_path, lines, model__positions=True, model__image__sizes=[[16, 64]])
    list(fitting(config))
    changes = {
        "train.init_from": tmp_path / "run",
        "model.image.sizes": [[16, 128]],
        "model.out_dim": 8,
    }
    plan = plan_of(with_values(config, changes))
    old, new = Reader(tmp_path / "run").engine.model.encoder.positions, plan.model.encoder.positions
    assert new.shape == (4, 32, 8)
    assert np.corrcoef(new[:, ::2].detach().flatten(), old.detach().flatten())[0, 1] > 0.9
    assert any(note.endswith("head.project.weight, classifier.weight") for note in plan.notes)
    assert "it was trained with model.image.sizes=[(16, 64)], model.out_dim=16" in "".join(
        plan.notes
    )
    with pytest.raises(InputError, match="most weights"):
        plan_of(small_config(tmp_path, lines, SMALL_VIT, train__init_from=tmp_path / "run"))


def test_a_fine_tuning_run_resumes_without_its_source(tmp_path, lines):
    list(fitting(small_config(tmp_path, lines)))
    config = small_config(tmp_path, lines, name="tuned", train__init_from=tmp_path / "run")
    list(fitting(config))
    (tmp_path / "run").rename(tmp_path / "gone")
    assert list(fitting(with_values(config, {"train.steps": 9})))[-1].step == 9
