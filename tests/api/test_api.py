import numpy as np
import pytest
import soundfile
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import voxmood
from helpers.recipe import read_rows, read_tsv
from voxmood.formats.kaldi.archives import read_matrix
from voxmood.formats.kaldi.tables import read_table


def test_score_matches_recipe_for_paths_and_arrays(trained, sheet):
    model, expected = voxmood.load_model(trained / "model"), read_tsv(trained / "predictions.tsv")[-1]
    score = model.score(sheet.parent / expected["id"])
    assert score.prediction == pytest.approx(float(expected["prediction"]), abs=1e-3)
    assert score.interval == pytest.approx(
        (float(expected["interval_low"]), float(expected["interval_high"])), abs=1e-3
    )
    samples, rate = soundfile.read(sheet.parent / expected["id"], dtype="int16")
    for array in (samples, samples / 32768, np.stack([samples, samples]), np.stack([samples, samples]).T):
        assert model.score(array, rate).prediction == pytest.approx(score.prediction, abs=1e-3)
    with pytest.raises(voxmood.UnusableError, match="silence"):
        model.score(np.zeros(20_000), 16_000)
    with pytest.raises(voxmood.UserError, match="sample_rate"):
        model.score(samples)


def test_mfcc_transformer_matches_recipe_features(trained, sheet):
    (frames,) = voxmood.MfccTransformer(deltas=0, voiced_only=False).transform([sheet.parent / "s001.wav"])
    np.testing.assert_allclose(
        frames, read_matrix(read_table(trained / "data/features/mfcc/feats.scp")["s001.wav"]), atol=1e-3
    )


def test_transformers_work_in_scikit_learn_pipeline(sheet):
    paths, scores = zip(*((row["path"], float(row["score"])) for row in read_rows(sheet)), strict=True)
    ivectors = voxmood.IvectorTransformer(num_gauss=8, ivector_dim=10, window_frames=100)
    pipeline = make_pipeline(voxmood.MfccTransformer(), ivectors, Ridge())
    predicted = clone(pipeline).fit(paths[:20], scores[:20]).predict(paths[20:])
    assert np.corrcoef(predicted, scores[20:])[0, 1] > 0.5
    np.testing.assert_allclose(
        pipeline.fit(paths[20:], scores[20:]).fit(paths[:20], scores[:20]).predict(paths[20:]), predicted
    )
    with pytest.raises(NotFittedError):
        clone(ivectors).transform([np.ones((50, 60))])
    with pytest.raises(voxmood.UserError, match=r"X\[0\] has shape"):
        ivectors.transform([np.ones((50, 3))])


def test_pool_is_exported():
    assert voxmood.pool(np.array([[0.9, 0.1], [0.4, 0.6], [0.4, 0.6]]), "histogram").argmax() == 1
